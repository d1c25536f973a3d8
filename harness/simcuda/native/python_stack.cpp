#include "python_stack.h"

#include <map>
#include <mutex>

// Weak, so they are null in a process without Python. A callback into Python would not do: it would
// swallow Ctrl-C, and tensors are freed while exceptions unwind.
#define PYTHON extern "C" __attribute__((weak, visibility("default")))
PYTHON int Py_IsInitialized();
PYTHON void Py_IncRef(void*);
PYTHON void Py_DecRef(void*);
PYTHON void* PyGILState_GetThisThreadState();
PYTHON int PyGILState_Ensure();
PYTHON void PyGILState_Release(int);
PYTHON int PyGC_Disable();
PYTHON int PyGC_Enable();
PYTHON void PyErr_Fetch(void**, void**, void**);
PYTHON void PyErr_Restore(void*, void*, void*);
PYTHON void* PyThreadState_GetFrame(void*);
PYTHON void* PyFrame_GetBack(void*);
PYTHON void* PyFrame_GetCode(void*);
PYTHON int PyFrame_GetLasti(void*);
PYTHON int PyFrame_GetLineNumber(void*);
PYTHON void* PyObject_GetAttrString(void*, const char*);
PYTHON void* PyUnicode_EncodeFSDefault(void*);
PYTHON char* PyBytes_AsString(void*);
#undef PYTHON

namespace simcuda {
namespace {

std::string text_attribute(void* object, const char* name) {
  void* text = PyObject_GetAttrString(object, name);
  void* bytes = text ? PyUnicode_EncodeFSDefault(text) : nullptr;
  std::string result = bytes ? PyBytes_AsString(bytes) : "?";
  Py_DecRef(bytes);
  Py_DecRef(text);
  return result;
}

const Frame* describe_frame(void* frame) {
  static auto& known = *new std::map<std::pair<void*, int>, Frame>;
  static std::mutex mutex;  // for the builds of Python that have no GIL
  void* code = PyFrame_GetCode(frame);
  std::lock_guard lock(mutex);
  const auto [entry, added] = known.try_emplace({code, PyFrame_GetLasti(frame)});
  if (added) {
    Py_IncRef(code);  // so that no other code gets its address
    entry->second = {text_attribute(code, "co_filename"), PyFrame_GetLineNumber(frame),
                     text_attribute(code, "co_name")};
  }
  Py_DecRef(code);
  return &entry->second;
}

}  // namespace

PythonStack python_stack() {
  PythonStack stack;
  void* thread = Py_IsInitialized && Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  if (!thread) return stack;
  stack.reserve(64);

  const int gil = PyGILState_Ensure();
  // Looking at frames allocates, and a collection would run any code in the middle of an operator.
  const bool collecting = PyGC_Disable();
  void *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  for (void* frame = PyThreadState_GetFrame(thread); frame;) {
    stack.push_back(describe_frame(frame));
    void* caller = PyFrame_GetBack(frame);
    Py_DecRef(frame);
    frame = caller;
  }
  PyErr_Restore(type, error, traceback);
  if (collecting) PyGC_Enable();
  PyGILState_Release(gil);
  return stack;
}

}  // namespace simcuda
