"""For libraries that are built on popxl, such as transforms and front ends. `popxl.editing` has the graph edits."""

from popxl.extending import devices, diagnostics, files, gradients, graphs, indices, jobs, seeds
from popxl.extending.devices import *
from popxl.extending.diagnostics import *
from popxl.extending.files import *
from popxl.extending.gradients import *
from popxl.extending.graphs import *
from popxl.extending.indices import *
from popxl.extending.jobs import *
from popxl.extending.seeds import *

__all__ = []
__all__ += devices.__all__
__all__ += diagnostics.__all__
__all__ += files.__all__
__all__ += gradients.__all__
__all__ += graphs.__all__
__all__ += indices.__all__
__all__ += jobs.__all__
__all__ += seeds.__all__
