"""For libraries that are built on popxl, such as transforms and front ends. `popxl.editing` has the graph edits."""

from popxl.extending.devices import *
from popxl.extending.diagnostics import *
from popxl.extending.files import *
from popxl.extending.gradients import *
from popxl.extending.graphs import *
from popxl.extending.indices import *
from popxl.extending.jobs import *
from popxl.extending.seeds import *
from popxl.extending.weights import *
