cmake_minimum_required(VERSION 3.18)
project(popxl LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Products are rounded unless a kernel asks for a fused multiply-add by name.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
# A short loop that happens to straddle two cache lines can take 30% longer.
add_compile_options(-falign-loops=32)
include_directories(csrc)

set(POPXL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
if(POPXL_SANITIZE)
  add_compile_options(-fsanitize=${POPXL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_link_options(-fsanitize=${POPXL_SANITIZE})
endif()

file(GLOB portable_sources CONFIGURE_DEPENDS csrc/*.cpp csrc/runtime/*.cpp csrc/kernels/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS csrc/kernels/simd/*.cpp)

pybind11_add_module(_popxl_engine NO_EXTRAS ${portable_sources})
target_link_libraries(_popxl_engine PRIVATE Threads::Threads)
target_precompile_headers(_popxl_engine PRIVATE <algorithm> <chrono> <complex> <functional> <thread> csrc/runtime/kernel.h)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_FLAGS MATCHES "stdlib=libc\\+\\+")
  # libc++ brings LLVM's unwinder. Unless GCC's comes first, an exception in another library crashes.
  target_link_libraries(_popxl_engine PRIVATE gcc_s)
endif()

# GCC interleaves independent vectors only if it is asked to.
set_source_files_properties(csrc/kernels/simd/map_steps.cpp csrc/kernels/simd/softmax.cpp PROPERTIES COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

# Compiles kernels/simd once more, into the namespace popxl::<name>.
function(add_instruction_set name)
  add_library(simd_${name} OBJECT ${simd_sources})
  target_compile_definitions(simd_${name} PRIVATE POPXL_ISA=${name})
  target_compile_options(simd_${name} PRIVATE ${ARGN})
  target_precompile_headers(simd_${name} PRIVATE csrc/kernels/simd/vec.h)
  target_link_libraries(_popxl_engine PRIVATE simd_${name})
endfunction()

# Narrowest first: of an inline function that several sets emit, the linker keeps the first copy.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  if(POPXL_SANITIZE)
    # Checking takes long to compile, so leave it out of code that this processor cannot run.
    file(STRINGS /proc/cpuinfo avx512_flags REGEX avx512vl)
    if(NOT avx512_flags)
      target_compile_options(simd_avx512 PRIVATE -fno-sanitize=all -O0)
    endif()
  endif()
endif()

# Beside the package and not in it, where Python started inside a clone would find the source tree instead.
install(TARGETS _popxl_engine LIBRARY DESTINATION .)
install(FILES csrc/popxl_cppimport.pth DESTINATION .)
