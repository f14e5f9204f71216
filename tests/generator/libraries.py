"""Small libraries that are declared through the generator's public names."""

import json
import re
import subprocess

from kernelcut.codegen import Family, Implementation, Inventory, Library, generate

CPU = Implementation("cpu", "cpu")

UNIT = """\
namespace demo {
{% for kernel in kernels %}
const char* {{ kernel.name }}() { return "{{ kernel.name }}"; }
{% endfor %}
}
"""


def family(name, *axes, **attributes):
    usual = {"signature": "const char*()", "header": "cstddef", "template": "unit.j2"}
    attributes = {"name": name, "axes": axes, "implementations": [CPU], **usual, **attributes}
    return type("Declared", (Family,), attributes)()


def library(folder, *families, unit=UNIT, **attributes):
    (folder / "unit.j2").write_text(unit)
    return Library("demo", families, folder, **attributes)


def kernels(sources):
    return [name for source in sources for name in source.kernels]


def inventory(declared, sources):
    """Read back from the generated tables, as a built library would give it."""
    literals = sources[-1].path.read_text().partition("manifest_json()")[2]
    pieces = re.findall(r'"(?:[^"\\]|\\.)*"', literals.replace(r"\?", "?"))
    return Inventory(declared, json.loads("".join(map(json.loads, pieces))))


def built(declared, **options):
    return inventory(declared, generate(declared, declared.templates / "out", **options))


def run_program(sources, body, stdin=""):
    """Compiles a main() with the generated sources, as one unit to save time."""
    folder = sources[-1].path.parent
    includes = "".join(f'#include "{source.path.name}"\n' for source in sources)
    main = f"#include <cstdio>\nusing namespace demo;\nint main() {{\n{body}\n}}\n"
    (folder / "main.cpp").write_text(includes + main)
    warnings = ["-Wall", "-Wextra", "-Werror", "-fsanitize=undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["g++", "-std=c++17", *warnings, "main.cpp"], cwd=folder, check=True)
    return subprocess.check_output(folder / "a.out", input=stdin, text=True)
