"""Reads the PTX of a compiled kernel into parameters, statements and labels."""

import re
from typing import NamedTuple


class Parameter(NamedTuple):
    name: str
    offset: int
    size: int


class Statement(NamedTuple):
    text: str
    guard: str | None  # the predicate register
    negated: bool
    opcode: str
    operands: str


def ptx_in(cubin: bytes) -> str:
    """The PTX that ptxas keeps in a cubin for debuggers, with a zero byte after each line."""
    start, end = cubin.find(b".version "), cubin.find(b"\0$L__func_end")
    if min(start, end) < 0:
        raise RuntimeError("the compiled kernel holds no PTX: unset TRITON_DISABLE_LINE_INFO")
    return cubin[start:end].replace(b"\0", b"\n").decode()


def _match(pattern: str, text: str) -> tuple[str, ...]:
    found = re.search(pattern, text, re.DOTALL)
    if not found:
        raise NotImplementedError(f"the simulator cannot read this PTX: {text[:200]}")
    return found.groups()


class Module:
    """A PTX module with one entry, up to the end of that entry's code."""

    def __init__(self, ptx: str) -> None:
        ptx = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*", "", ptx, flags=re.MULTILINE)
        self.name, header, threads, body = _match(
            r"\.entry (\w+)\((.*?)\).*?\.reqntid (\d+).*?\n\{(.*)", ptx
        )
        self.threads = int(threads)
        self.shared_arrays: list[str] = re.findall(r"\.extern \.shared .*? (\w+)\[", ptx)
        self.strings = {
            name: bytes(map(int, values.split(",")))
            for name, values in re.findall(r"\.global .*?\.b8 (\w+)\[\d+\] = \{(.*?)\}", ptx)
        }
        self.parameters: list[Parameter] = []
        end = 0
        for bits, name in re.findall(r"\.param \.[a-z](\d+) [^,]*?(\w+)\s*(?:,|$)", header):
            size = int(bits) // 8
            offset = end + -end % size
            self.parameters.append(Parameter(name, offset, size))
            end = offset + size
        self.statements: list[Statement] = []
        self.labels: dict[str, int] = {}  # the statement that each stands before
        self.branch_tables: dict[str, list[str]] = {}
        for text in (*body.split(";"), "ret"):
            self._read(" ".join(text.split()))

    def _read(self, text: str) -> None:
        label = ""
        while found := re.match(r"(?:[{}]|([$\w]+):(?!:))\s*", text):  # a brace or a label
            label, text = found[1], text[found.end() :]
            if label:
                self.labels[label] = len(self.statements)
        if text.startswith(".branchtargets"):
            self.branch_tables[label] = re.findall(r"\$\w+", text)
        elif text and not text.startswith((".reg", ".param", ".local")):
            # The one call is that of a failed assertion. Its arguments become registers.
            text = re.sub(r"^st\.param(\S+) \[(\w+)(?:\+0)?\]", r"mov\1 \2", text)
            negated, guard, opcode, operands = _match(r"^(?:@(!?)(\S+) )?(\S+) ?(.*)", text)
            self.statements.append(Statement(text, guard, bool(negated), opcode, operands))
