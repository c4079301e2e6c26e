// The tape's work for each call of torch, which pystate/kernels/_tape.py documents. In Python it
// would take ten times as long as a small operation does.
#include "python/frames.h"
#include "python/torch_bridge.h"

namespace pystate::python {
namespace {

// An attribute's name, interned once.
class Name {
 public:
  explicit Name(const char* text) : text_(text) {}

  py::object of(py::handle owner) const { return checked(PyObject_GetAttr(owner.ptr(), str())); }

  void set(py::handle owner, py::handle value) const {
    if (PyObject_SetAttr(owner.ptr(), str(), value.ptr()) != 0) throw py::error_already_set();
  }

  template <class... Arguments>
  py::object call(py::handle owner, const Arguments&... arguments) const {
    PyObject* const all[] = {owner.ptr(), arguments.ptr()...};
    return checked(PyObject_VectorcallMethod(str(), all, 1 + sizeof...(arguments), nullptr));
  }

  static py::object checked(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

 private:
  PyObject* str() const { return str_ ? str_ : str_ = PyUnicode_InternFromString(text_); }

  const char* text_;
  mutable PyObject* str_ = nullptr;
};

const Name kParts("parts"), kRegistry("registry"), kKey("key"), kStandIn("stand_in"),
    kVersion("version"), kEntry("entry"), kPath("path"), kNumber("number"), kFunction("function"),
    kArgs("args"), kKwargs("kwargs"), kSources("sources"), kLine("line"), kOwnLine("own_line"),
    kGradEnabled("grad_enabled"), kTensorVersion("_version"), kIsInference("is_inference"),
    kIsCpu("is_cpu"), kStorage("untyped_storage"), kKeepOther("keep_other"), kTidy("tidy"),
    kTidyAt("tidy_at"), kRecord("record"), kFinish("finish_call"), kRandom("random"),
    kAutocast("autocast"), kCollectors("collectors"), kCollect("collect"), kNdim("ndim"),
    kIsFloat("is_floating_point"), kRequiresGrad("requires_grad"), kDetach("detach"),
    kLastScalar("last_scalar");

// These are the positions in `TensorRegistry.parts` and in `TapeRecorder.parts`.
enum {
  kSlots,
  kWrites,
  kEntries,
  kNumbers,
  kRelease,
  kEntryType,
  kOutputType,
  kSlotType,
  kPlain,
  kOwners
};
enum {
  kKinds,
  kIsGradEnabled,
  kIsAnyAutocastOn,
  kAutocastNow,
  kIsCapturing,
  kRandomNow,
  kObstacles
};
// These are the values of `kinds`.
enum { kIgnored, kComputes, kSelects, kDraws, kImports, kOther };

py::handle at(py::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

bool is_true(py::handle function) {
  const int truth = PyObject_IsTrue(Name::checked(PyObject_CallNoArgs(function.ptr())).ptr());
  if (truth < 0) throw py::error_already_set();
  return truth;
}

py::object look_up(py::handle dict, py::handle key) {
  PyObject* const value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

py::object id_of(py::handle value) { return Name::checked(PyLong_FromVoidPtr(value.ptr())); }

py::object version_of(py::handle value) {
  const bool has_one = torch::is_tensor(value) && kIsInference.call(value).ptr() != Py_True;
  return has_one ? kTensorVersion.of(value) : py::none();
}

// A view of a TensorRegistry.
class Registry {
 public:
  explicit Registry(py::handle registry) : registry_(registry), parts_(kParts.of(registry)) {}

  // Returns the value's stand-in, or null if it has none that is current. `write` gets the entry
  // that last wrote to the value's memory, if there is one.
  py::object stand_in_of(py::handle value, py::object& write) const {
    const py::object slot = look_up(part(kSlots), id_of(value));
    if (!slot || !Name::checked(PyObject_CallNoArgs(slot.ptr())).is(value)) return {};
    if (PyDict_GET_SIZE(part(kWrites).ptr()) && torch::has_storage(value)) {
      const py::object storage = kStorage.call(value);
      write = look_up(part(kWrites), Name::checked(PyWeakref_NewRef(storage.ptr(), nullptr)));
    }
    const py::object stand_in = kStandIn.of(slot);
    const py::object producer = write ? write : is_output(stand_in) ? kEntry.of(stand_in) : write;
    if (producer && kFunction.of(producer).is_none()) return {};
    return write || kVersion.of(slot).equal(version_of(value)) ? stand_in : py::object();
  }

  bool is_output(py::handle stand_in) const {
    return stand_in && py::type::handle_of(stand_in).is(part(kOutputType));
  }

  void link(py::handle value, py::handle stand_in, py::handle on_release) const {
    PyObject* const arguments[] = {value.ptr(), on_release.ptr()};
    const auto slot =
        Name::checked(PyObject_Vectorcall(part(kSlotType).ptr(), arguments, 2, nullptr));
    const py::object key = id_of(value);
    kKey.set(slot, key);
    kStandIn.set(slot, stand_in);
    kVersion.set(slot, version_of(value));
    if (PyDict_SetItem(part(kSlots).ptr(), key.ptr(), slot.ptr())) throw py::error_already_set();
  }

  void add_result(py::handle value, py::handle entry, py::handle path) const {
    const py::object output = blank(kOutputType);
    kEntry.set(output, entry);
    kPath.set(output, path);
    link(value, output, part(kRelease));
  }

  // Returns the stand-in of a value that the tape knows, after noting its sources, or else null.
  py::object keep_known(py::handle value, py::list& sources) const {
    py::object write;
    const py::object stand_in = stand_in_of(value, write);
    if (!stand_in) return {};
    if (write) sources.append(write);
    sources.append(is_output(stand_in) ? kEntry.of(stand_in) : stand_in);
    return stand_in;
  }

  py::object new_entry(py::handle function, py::handle args, py::handle kwargs) const {
    const py::object entry = blank(kEntryType);
    py::list sources;
    kNumber.set(entry, Name::checked(PyIter_Next(part(kNumbers).ptr())));
    kFunction.set(entry, function);
    kSources.set(entry, sources);
    const auto keep = [&](py::handle value) {
      if (is_plain(value)) return py::reinterpret_borrow<py::object>(value);
      const py::object known = torch::is_tensor(value) ? keep_known(value, sources) : py::object();
      return known ? known : kKeepOther.call(registry_, value, entry);
    };
    const py::tuple given = py::reinterpret_borrow<py::object>(args);
    py::tuple kept(given.size());
    for (size_t i = 0; i < given.size(); ++i) kept[i] = keep(at(given, i));
    kArgs.set(entry, kept);
    py::dict kept_by_name;
    if (!kwargs.is_none()) {
      for (const auto item : py::dict(py::reinterpret_borrow<py::object>(kwargs))) {
        kept_by_name[item.first] = keep(item.second);
      }
    }
    kKwargs.set(entry, kept_by_name);
    const py::tuple lines = calling_lines(part(kOwners));
    kLine.set(entry, at(lines, 0));
    kOwnLine.set(entry, at(lines, 1));

    auto entries = py::reinterpret_borrow<py::list>(part(kEntries));
    entries.append(Name::checked(PyWeakref_NewRef(entry.ptr(), nullptr)));
    if (entries.size() > kTidyAt.of(registry_).cast<size_t>()) kTidy.call(registry_);
    return entry;
  }

 private:
  py::handle part(int index) const { return at(parts_, index); }

  // Makes an instance without running its `__init__`. Its class has defaults for the rest.
  py::object blank(int type) const {
    auto* const kind = reinterpret_cast<PyTypeObject*>(part(type).ptr());
    return Name::checked(PyBaseObject_Type.tp_new(kind, py::tuple().ptr(), nullptr));
  }

  bool is_plain(py::handle value) const {
    if (!PyTuple_CheckExact(value.ptr())) {
      return PySet_Contains(part(kPlain).ptr(), py::type::handle_of(value).ptr()) == 1;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value.ptr()); ++i) {
      if (PyTuple_Check(at(value, i).ptr()) || !is_plain(at(value, i))) return false;
    }
    return true;
  }

  py::handle registry_;
  py::object parts_;
};

bool has_special_keyword(py::handle kwargs) {
  if (kwargs.is_none() || !PyDict_GET_SIZE(kwargs.ptr())) return false;
  return kwargs.contains("out") || kwargs.contains("generator") ||
         (kwargs.contains("inplace") && !py::object(kwargs["inplace"]).is(py::handle(Py_False)));
}

// The mode's `__torch_function__`. It records a call that returns one plain tensor, and leaves
// every other call that matters to the recorder's Python.
py::object record_call(py::handle recorder, py::handle function, py::handle args,
                       py::handle kwargs) {
  const py::object parts = kParts.of(recorder);
  const auto call = [&] {
    return Name::checked(
        PyObject_Call(function.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr()));
  };
  const long kind =
      PyLong_AsLong(Name::checked(PyObject_GetItem(at(parts, kKinds).ptr(), function.ptr())).ptr());
  const py::handle first = PyTuple_GET_SIZE(args.ptr()) ? at(args, 0) : Py_None;
  const bool takes_tensor = torch::is_tensor(first);
  if (kind == kIgnored || (kind == kImports && !takes_tensor)) return call();

  bool is_ordinary = kind != kOther && takes_tensor == torch::is_plain_tensor(first) &&
                     !has_special_keyword(kwargs);
  for (Py_ssize_t i = kObstacles; is_ordinary && i < PyTuple_GET_SIZE(parts.ptr()); ++i) {
    is_ordinary = !is_true(at(parts, i));
  }
  if (!is_ordinary) return kRecord.call(recorder, function, args, kwargs);

  const py::object random = kind == kDraws ? at(parts, kRandomNow)(args, kwargs) : py::none();
  const py::object result = call();
  if (result.is(first)) return result;
  try {
    const py::object owner = kRegistry.of(recorder);
    const Registry registry(owner);
    const bool is_plain = torch::is_plain_tensor(result);
    const bool is_on_cpu = is_plain && kIsCpu.of(result).ptr() == Py_True;
    py::object write;
    if (!is_plain || (!is_on_cpu && (!takes_tensor || is_true(at(parts, kIsCapturing)))) ||
        (kind == kSelects && !registry.is_output(registry.stand_in_of(first, write)))) {
      kFinish.call(recorder, function, args, kwargs, result, random);
      return result;
    }
    const py::object entry = registry.new_entry(function, args, kwargs);
    if (!is_true(at(parts, kIsGradEnabled))) {
      kGradEnabled.set(entry, py::handle(Py_False));
    } else if (!kNdim.of(result).cast<int>() && kRequiresGrad.of(result).ptr() == Py_True) {
      kLastScalar.set(recorder, py::make_tuple(kDetach.call(result), kLine.of(entry)));
    }
    if (!is_on_cpu || is_true(at(parts, kIsAnyAutocastOn)))
      kAutocast.set(entry, at(parts, kAutocastNow)());
    if (!random.is_none()) kRandom.set(entry, random);
    registry.add_result(result, entry, py::tuple());
    if (py::len(kCollectors.of(recorder)) && !kNdim.of(result).cast<int>() &&
        kIsFloat.call(result).ptr() == Py_True) {
      kCollect.call(recorder, result, entry, args);
    }
  } catch (py::error_already_set& error) {
    // A call that cannot be recorded leaves a gap in the tape, and must not end the run.
    if (!error.matches(PyExc_Exception)) throw;
  }
  return result;
}

// These two are called for every operation, so they bypass pybind11's dispatch.
PyObject* torch_function(PyObject*, PyObject* const* given, Py_ssize_t count) {
  try {
    if (count < 3 || count > 5) throw py::type_error("__torch_function__ takes 2 to 4 arguments");
    const py::tuple args =
        count > 3 ? py::tuple(py::reinterpret_borrow<py::object>(given[3])) : py::tuple();
    const bool has_kwargs = count > 4 && PyDict_Check(given[4]);
    return record_call(given[0], given[1], args, has_kwargs ? given[4] : Py_None).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
  return nullptr;
}

PyObject* release_slot(PyObject* slots, PyObject* slot) {
  try {
    const py::object key = kKey.of(slot);
    if (look_up(slots, key).ptr() == slot && PyDict_DelItem(slots, key.ptr())) return nullptr;
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

PyMethodDef torch_function_method = {
    "__torch_function__",
    reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(torch_function)), METH_FASTCALL,
    nullptr};
PyMethodDef release_method = {"release_slot", release_slot, METH_O, nullptr};

py::object or_none(const py::object& value) { return value ? value : py::none(); }

}  // namespace

void bind_tape(py::module_& module) {
  const auto function = Name::checked(PyCFunction_New(&torch_function_method, nullptr));
  module.attr("torch_function") = Name::checked(PyInstanceMethod_New(function.ptr()));
  module.def("slot_releaser", [](const py::dict& slots) {
    return Name::checked(PyCFunction_New(&release_method, slots.ptr()));
  });
  module.def("stand_in_of", [](py::handle registry, py::handle value) {
    py::object write;
    return or_none(Registry(registry).stand_in_of(value, write));
  });
  module.def("keep_known", [](py::handle registry, py::handle value, py::list sources) {
    return or_none(Registry(registry).keep_known(value, sources));
  });
  module.def("link",
             [](py::handle registry, py::handle value, py::handle stand_in, py::handle on_release) {
               Registry(registry).link(value, stand_in, on_release);
             });
  module.def("add_result",
             [](py::handle registry, py::handle value, py::handle entry, py::handle path) {
               Registry(registry).add_result(value, entry, path);
             });
  module.def("new_entry",
             [](py::handle registry, py::handle function, py::handle args, py::handle kwargs) {
               return Registry(registry).new_entry(function, args, kwargs);
             });
}

}  // namespace pystate::python
