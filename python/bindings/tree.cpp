#include "tree.h"

#include <cmath>

#include "support/containers.h"
#include "support/error.h"

namespace kiln::python {
namespace {

std::string described(nb::handle value) {
  if (nb::isinstance<nb::dict>(value)) return text("a dict with the keys {}", nb::repr(nb::list(value)).c_str());
  if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
    return text("a {} of {}", nb::inst_name(value).c_str(), nb::len(value));
  }
  return text("a {}", nb::inst_name(value).c_str());
}

void flatten_sequence(const Tree& tree, nb::handle value, Slots slots) {
  PyObject* sequence = value.ptr();
  const bool fits =
      (PyTuple_Check(sequence) || PyList_Check(sequence)) && Py_SIZE(sequence) == std::ssize(tree.children);
  if (!fits) {
    fail(Fault::Input, "input {} must be a list or tuple of {}, and is {}", tree.name, tree.children.size(),
         described(value));
  }
  for (size_t i = 0; i < tree.children.size(); ++i) tree.children[i].flatten(PySequence_Fast_ITEMS(sequence)[i], slots);
}

void flatten_dict(const Tree& tree, nb::handle value, Slots slots) {
  const bool fits = PyDict_Check(value.ptr()) && PyDict_Size(value.ptr()) == std::ssize(tree.children);
  for (Py_ssize_t i = 0; i < std::ssize(tree.children) || !fits; ++i) {
    PyObject* item = fits ? PyDict_GetItem(value.ptr(), PyTuple_GET_ITEM(tree.detail.ptr(), i)) : nullptr;
    if (item == nullptr) {
      fail(Fault::Input, "input {} must be a dict with the keys {}, and is {}", tree.name,
           nb::repr(nb::list(tree.detail)).c_str(), described(value));
    }
    tree.children[i].flatten(item, slots);
  }
}

// Python's == takes -0.0 for 0.0, and no NaN for another.
bool is_same_constant(nb::handle value, nb::handle expected) {
  if (!value.equal(expected)) return !value.equal(value) && !expected.equal(expected);
  return !nb::isinstance<nb::float_>(value) ||
         std::signbit(nb::cast<double>(value)) == std::signbit(nb::cast<double>(expected));
}

void check_constant(const Tree& tree, nb::handle value) {
  const nb::handle expected = tree.detail;
  if (value.is(expected)) return;
  if (value.type().is(expected.type()) && is_same_constant(value, expected)) return;
  fail(Fault::Input, "input {} was fixed at {} when the model was traced, and is {}", tree.name,
       nb::repr(expected).c_str(), nb::repr(value).c_str());
}

}  // namespace

void Tree::flatten(nb::handle value, Slots slots) const {
  switch (kind) {
    case Kind::Leaf:
      slots[slot] = nb::borrow(value);
      break;
    case Kind::Constant:
      check_constant(*this, value);
      break;
    case Kind::Dict:
      flatten_dict(*this, value, slots);
      break;
    case Kind::Custom:
      flatten_sequence(*this, detail(value), slots);
      break;
    default:
      flatten_sequence(*this, value, slots);
  }
}

nb::object Tree::rebuild(Slots slots) const {
  if (kind == Kind::Leaf) return slots[slot];
  if (kind == Kind::Constant) return detail;
  if (kind == Kind::Dict) {
    nb::dict items;
    for (size_t i = 0; i < children.size(); ++i) items[detail[i]] = children[i].rebuild(slots);
    return items;
  }
  nb::object items =
      nb::steal(kind == Kind::Tuple ? PyTuple_New(std::ssize(children)) : PyList_New(std::ssize(children)));
  if (!items.is_valid()) throw nb::python_error();
  for (size_t i = 0; i < children.size(); ++i) {
    PySequence_Fast_ITEMS(items.ptr())[i] = children[i].rebuild(slots).release().ptr();
  }
  return kind == Kind::Custom ? detail(items) : items;
}

void flatten_arguments(const std::vector<Parameter>& parameters, const nb::tuple& args, const nb::dict& kwargs,
                       Slots slots) {
  const auto positional = static_cast<int>(args.size());
  const bool fits = args.size() + kwargs.size() == parameters.size();
  for (size_t i = 0; i < parameters.size() || !fits; ++i) {
    PyObject* value = nullptr;
    if (fits) {
      const int position = parameters[i].position;
      value = position >= 0 && position < positional ? PyTuple_GET_ITEM(args.ptr(), position)
                                                     : PyDict_GetItem(kwargs.ptr(), parameters[i].name.ptr());
    }
    if (value == nullptr) {
      const auto name = [](const Parameter& each) {
        return text("{}{}", each.name.c_str(), each.position < 0 ? "=" : "");
      };
      fail(Fault::Input, "the model was compiled for the arguments ({}), and got {} by position and {} by name",
           join(mapped(parameters, name)), positional, nb::repr(kwargs.keys()).c_str());
    }
    parameters[i].tree.flatten(value, slots);
  }
}

}  // namespace kiln::python
