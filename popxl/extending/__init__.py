"""For libraries that are built on popxl, such as transforms and front ends. `popxl.editing` has the graph edits."""

from popxl.extending import devices, diagnostics, files, graphs, indices, jobs
from popxl.extending.devices import *
from popxl.extending.diagnostics import *
from popxl.extending.files import *
from popxl.extending.graphs import *
from popxl.extending.indices import *
from popxl.extending.jobs import *

__all__ = []
__all__ += devices.__all__
__all__ += diagnostics.__all__
__all__ += files.__all__
__all__ += graphs.__all__
__all__ += indices.__all__
__all__ += jobs.__all__
