// No exception may cross the C interface, so each becomes a status which _native/cpu_library.py
// raises as an error.
#pragma once

#include <new>

namespace jc {

enum Status : int { kOk, kOutOfMemory, kParallelForError, kInterrupted };

struct ParallelForError {};
struct Interrupted {};

template <class Function>
Status catch_exceptions(Function function) {
  try {
    function();
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const ParallelForError&) {
    return kParallelForError;
  } catch (const Interrupted&) {
    return kInterrupted;
  }
  return kOk;
}

}  // namespace jc
