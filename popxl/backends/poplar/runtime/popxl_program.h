// The C interface of a program that popxl generated for Poplar.
//
// Streams, variables and remote buffers are numbered as in `describe()`. Data has the device's own format:
// row-major, little-endian, with IEEE halves and a byte per bool. Use a program from one thread at a time.
#pragma once

#include <stddef.h>

#define POPXL_INTERFACE_VERSION 2
#define POPXL_ALL_REPLICAS 0xffffffffu
#define POPXL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct popxl_program popxl_program;

// Serves a print, a computation on the host, or after the run the first check that failed. `data` holds the
// call's tensors end to end. Calls never overlap.
typedef void (*popxl_host_call)(void* context, unsigned call, unsigned replica, const void* data);
typedef void (*popxl_bytes_sink)(void* context, const void* data, size_t bytes);

// A function that returns int gives 0, or else 1 and leaves this thread a message.
POPXL_API const char* popxl_last_error(void);

// Builds and compiles the graph, for the target that POPXL_POPLAR_TARGET names. `options` has the keys and
// values of engine options in turn, then NULL.
POPXL_API int popxl_create(popxl_program** program, const void* constants, size_t bytes,
                           const char* const* options);
POPXL_API void popxl_destroy(popxl_program* program);

// `popxl_create` in steps, for a caller that caches: build, and then either compile or restore.
POPXL_API int popxl_build(popxl_program** program, const void* constants, size_t bytes,
                          const char* const* options);
// Names the target. It is empty if an executable for it cannot be kept, and `keep` must then be NULL.
POPXL_API const char* popxl_target(const popxl_program* program);
POPXL_API int popxl_compile(popxl_program* program, popxl_bytes_sink keep, void* context);
// Takes what `keep` was given by this library, for the same target and options.
POPXL_API int popxl_restore(popxl_program* program, const void* executable, size_t bytes);

// Not a status: 1, or 0 if the target only compiles.
POPXL_API int popxl_can_run(const popxl_program* program);

// Takes free IPUs and loads the program. Variables and remote buffers start as zeros.
POPXL_API int popxl_attach(popxl_program* program);
POPXL_API int popxl_detach(popxl_program* program);

// Moves bytes of one replica's variable or remote buffer. A write to POPXL_ALL_REPLICAS is held and sent
// once.
POPXL_API int popxl_write(popxl_program* program, unsigned storage, unsigned replica, size_t offset,
                          const void* data, size_t bytes);
POPXL_API int popxl_read(popxl_program* program, unsigned storage, unsigned replica, size_t offset,
                         void* data, size_t bytes);

// Runs the main graph once. Each stream's array is (transfers, replicas, tensor), and it is a failure
// if one runs out or a check fails. `counts` gets the transfers made on each input and then each output. It
// may be NULL, and so may `host_call`.
POPXL_API int popxl_run(popxl_program* program, const void* const* inputs, void* const* outputs,
                        size_t transfers, size_t* counts, popxl_host_call host_call, void* context);
// From within a host call that computes: its results, each padded to a multiple of 16 bytes.
POPXL_API int popxl_reply(popxl_program* program, unsigned replica, const void* data, size_t bytes);

#ifdef __cplusplus
}
#endif
