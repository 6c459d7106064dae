// A module that any CPU can import. Merely importing a build can hit an illegal instruction.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "builds.h"

NB_MODULE(_builds, module) { module.def("runnable_builds", polyrail::runnable_builds); }
