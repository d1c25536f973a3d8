"""Python expressions for names, devices and tensors, as a person would write them."""

import keyword
import re
import symtable
from collections.abc import Iterator

from offcheck.networks.values import DTYPES
from offcheck.wire import Json


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def split(path: str) -> tuple[str, str]:
    parent, _, name = path.rpartition(".")
    return parent, name


def is_attribute(name: str) -> bool:
    # Inside a class, Python mangles a name that starts with two underscores.
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def module_at(root: str, path: str) -> str:
    if not path:
        return root
    if all(map(is_attribute, path.split("."))):
        return f"{root}.{path}"
    return f"{root}.get_submodule({path!r})"


def tensor_at(root: str, path: str) -> str:
    parent, name = split(path)
    owner = module_at(root, parent)
    return f"{owner}.{name}" if is_attribute(name) else f"getattr({owner}, {name!r})"


def owner_and_name(root: str, path: str) -> str:
    """The first two arguments of `setattr`, and of most helpers that edit a module."""
    parent, name = split(path)
    return f"{module_at(root, parent)}, {name!r}"


def assign(root: str, path: str, value: str) -> str:
    if is_attribute(split(path)[1]):
        return f"{tensor_at(root, path)} = {value}"
    return f"setattr({owner_and_name(root, path)}, {value})"


def delete(root: str, path: str) -> str:
    if is_attribute(split(path)[1]):
        return f"del {tensor_at(root, path)}"
    return f"delattr({owner_and_name(root, path)})"


def register(root: str, path: str, role: str, value: str) -> str:
    parent, name = split(path)
    owner = module_at(root, parent)
    if role != "parameter":
        persistent = ", persistent=False" if role == "non-persistent" else ""
        return f"{owner}.register_buffer({name!r}, {value}{persistent})"
    if value == "None" or not is_attribute(name):
        return f"{owner}.register_parameter({name!r}, {value})"
    return assign(root, path, value)


def call(function: str, *arguments: str, **options: str | None) -> str:
    """Options that are `None` are left out."""
    named = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def dtype(name: str) -> str:
    return str(DTYPES[name])


def dtype_option(name: str) -> str | None:
    return None if name == "f32" else dtype(name)


def device(name: str) -> str:
    return f"torch.device({name!r})"


def random_tensor(value: Json) -> str:
    """A tensor with the dtype and shape of the protocol's `Value`."""
    shape, kind = tuple(value["shape"]), value["dtype"]
    if not DTYPES[kind].is_floating_point:
        return call("torch.randint", "2" if kind == "bool" else "100", str(shape), dtype=dtype(kind))
    sizes = ", ".join(map(str, shape)) or "()"
    if kind == "fp8":
        return f"torch.randn({sizes}).to({dtype(kind)})"
    return call("torch.randn", sizes, dtype=dtype_option(kind))


def new_tensor(spec: Json, role: str) -> str:
    """A tensor like the protocol's `Tensor`, to be registered in this role."""
    value = spec["value"]
    text = random_tensor(value)
    if not spec["contiguous"] and (rank := len(value["shape"])) > 1:
        backwards = ", ".join(map(str, reversed(range(rank))))
        transposed = random_tensor({**value, "shape": value["shape"][::-1]})
        text = transposed + (".t()" if rank == 2 else f".permute({backwards})")
    if role != "parameter":
        return text
    return call("nn.Parameter", text, requires_grad=None if spec["requires_grad"] else "False")


def indent(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def statements(lines: list[str]) -> list[str]:
    """One text for each statement that is in no other."""
    return re.split(r"\n(?![ )\]}]|except|finally|else)", "\n".join(lines)) if lines else []


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _symbols(child)


def used_names(*lines: str) -> set[str]:
    """The global names that the code reads."""
    symbols = _symbols(symtable.symtable("\n".join(lines), "script", "exec"))
    return {symbol.get_name() for symbol in symbols if symbol.is_referenced()}


def assigned_names(code: str) -> set[str]:
    symbols = symtable.symtable(code, "script", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
