"""Reads the installed vLLM's source, including the model classes that only CUDA can import."""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import vllm

ROOT = Path(vllm.__file__).parent
OTHER_PLATFORMS = re.compile(r"(^|/)(amd|xpu|cpu|third_party)/|rocm|aiter|xpu_|cpu_|amx_|zentorch")
BACKENDS = "v1/attention/"
# What vLLM picks from on CUDA.
STOCK = re.compile(r"attention/backends/(mla/)?(flash|triton_(attn|mla)|flex|cutlass|composite)")
_METADATA_TYPES = re.compile(r"\b(MLACommon|SparseMLACommon|FlashAttention|)(Attention)?Metadata\b")
_FETCHES_METADATA = re.compile(r"get_attention_context\(|\battn_metadata\w*(\[|\.get\()")


@cache
def texts():
    paths = (path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.py"))
    return {path: (ROOT / path).read_text() for path in paths if not OTHER_PLATFORMS.search(path)}


@cache
def nodes(path):
    return list(ast.walk(ast.parse(texts()[path])))


def stock_nodes():
    return [node for path in texts() if STOCK.search(path) for node in nodes(path)]


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def attributes(among, owners):
    """Those that are read from something called one of ``owners``, by a dot or by ``getattr``."""
    found = set()
    for node in among:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and _last_name(node.func) == "getattr":
            owner, name = node.args[0], getattr(node.args[1], "value", None)
        else:
            continue
        if isinstance(name, str) and _last_name(owner) in owners:
            found.add(name)
    return found


def _names_of_metadata(among):
    names = {"attn_metadata"}
    for node in among:
        if isinstance(node, ast.arg) and node.annotation:
            if _METADATA_TYPES.search(ast.unparse(node.annotation)):
                names.add(node.arg)
        elif isinstance(node, ast.Assign) and _FETCHES_METADATA.search(ast.unparse(node.value)):
            target = node.targets[0]
            names.add(_last_name(target.elts[0] if isinstance(target, ast.Tuple) else target))
    return names - {"_", None}


def _outside_backends(pattern):
    return [
        path
        for path, text in texts().items()
        if not path.startswith(BACKENDS) and re.search(pattern, text)
    ]


def metadata_fields():
    """By file. vLLM also calls the dictionary of every layer's metadata ``attn_metadata``."""
    return {
        path: attributes(nodes(path), _names_of_metadata(nodes(path))) - set(dir(dict))
        for path in _outside_backends("attn_metadata|get_attention_context")
    }


def impl_attributes():
    """By file."""
    paths = _outside_backends(r"(?s)\A(?=.*\bimpl\b).*(Attention|attn)")
    return {path: attributes(nodes(path), {"impl", "layer_impl"}) for path in paths}


def hooks():
    """What the base classes declare, and what any file asks of a backend, a builder or an impl."""
    found = {
        name
        for path in texts()
        if re.search("attention/backend.py|mla_attention.py|prefill/base.py", path)
        for node in nodes(path)
        if isinstance(node, ast.ClassDef) and not node.name.endswith("Attention")
        for member in node.body
        for name in [getattr(member, "name", None) or _last_name(getattr(member, "target", None))]
    }
    owners = {"backend", "attn_backend", "backend_cls", "builder", "builder_cls", "impl"}
    for path in _outside_backends(r"(backend|builder|impl)(_cls)?(\.|, \")supports_"):
        if "Attention" in texts()[path]:
            found |= attributes(nodes(path), owners)
    return {name for name in found if name and re.match(r"supports_|\w+_supported$", name)}


def parameters(among, class_pattern, method):
    found = defaultdict(set)
    for node in among:
        if isinstance(node, ast.ClassDef) and re.search(class_pattern, node.name):
            for member in node.body:
                if isinstance(member, ast.FunctionDef) and member.name == method:
                    arguments = *member.args.args[1:], *member.args.kwonlyargs
                    found[node.name] |= {each.arg for each in arguments}
    return set().union(*found.values())
