// Where the calling thread is in its Python code. Nothing here depends on torch, or links Python.
#pragma once

#include <string>
#include <vector>

namespace simcuda {

// Never destroyed, and there is one for each call in the code, so pointers can be compared.
struct Frame {
  std::string file;
  int line;
  std::string function;
};

// The innermost first.
using PythonStack = std::vector<const Frame*>;

// Empty in a thread that Python does not know. It takes the GIL, so hold no lock of ours.
PythonStack python_stack();

}  // namespace simcuda
