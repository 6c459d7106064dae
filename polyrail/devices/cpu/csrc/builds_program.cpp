// CMake runs this to learn which builds the host can run. It prints them as a CMake list.
#include <cstdio>

#include "builds.h"

int main() {
  for (const char* separator = ""; const std::string& build : polyrail::runnable_builds()) {
    std::printf("%s%s", separator, build.c_str());
    separator = ";";
  }
}
