"""Fails unless each kernel in an aarch64 object file has a loop of vector instructions.

`scripts/platforms assembly` makes the object. The compiled loops all share a few names, so a kernel
is known by a function that the debug information says was inlined into it.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

# What it does, the function that is compiled, and one that is inlined there.
KERNELS = [
    ("bf16 to f32", "next_hop::portable", "bf16_to_f32"),
    ("f32 to bf16", "next_hop::portable", "f32_to_bf16"),
    ("f16 to f32", "next_hop::portable", "f16_to_f32"),
    ("f32 to f16", "next_hop::portable", "f32_to_f16"),
    ("fp8 to f32", "next_hop::portable", "to_f32"),
    ("f32 to fp8", "next_hop::portable", "from_f32"),
    ("byte swap", "swap::portable", "swap_bytes"),
    ("Q4_K to f32", "to_f32::portable", "q4_k"),
    ("Q8_0 to f32", "to_f32::portable", "q8_0"),
    ("transpose", "fill_tile", "interleave"),
]

# The rest of a good loop is counting, and the scales of quantized blocks.
LEAST_VECTOR_SHARE = 1 / 3

WHOLE_VECTOR = re.compile(r"\bv\d+\.\d+[bhsd]|\bq\d+")
# Moving lanes singly is scalar work in vector registers. Multiplying by a lane is not.
SINGLE_LANE = re.compile(r"(mov|[su]mov|ld1|st1)\t.*\.[bhsd]}?\[")
BRANCH = re.compile(r"(?:b|b\.\w+|cbn?z|tbn?z)\t.*?([0-9a-f]+) <")


@dataclass
class Function:
    name: str
    inlined: set[str]
    instructions: dict[int, str]

    def loops(self) -> Iterator[list[str]]:
        for end, instruction in self.instructions.items():
            if (branch := BRANCH.match(instruction)) and (start := int(branch[1], 16)) < end:
                yield [text for at, text in self.instructions.items() if start <= at <= end]

    def vector_share(self) -> float:
        """That of its best loop, leaving out those that move single lanes."""
        whole = (loop for loop in self.loops() if not any(map(SINGLE_LANE.match, loop)))
        shares = (
            sum(bool(WHOLE_VECTOR.search(text)) for text in loop) / len(loop) for loop in whole
        )
        return max(shares, default=0)


def binutil(name: str, *arguments: str) -> str:
    return subprocess.check_output([f"aarch64-linux-gnu-{name}", *arguments], text=True)


def kernel_functions(path: str) -> Iterator[Function]:
    symbols = re.findall(r" [tT] (\S+6kernel\S+)", binutil("nm", path))
    sections = [f"--section=.text.{symbol}" for symbol in symbols]
    options = ["--disassemble", "--demangle", "--line-numbers", "--inlines", "--no-show-raw-insn"]
    for text in binutil("objdump", *options, *sections, path).split("\nDisassembly of ")[1:]:
        name = re.findall(r"<(.*)>:", text)[0]
        frames = re.findall(r"^(\w+).*\(\):$|^inlined by \S+ \((\w+)", text, re.MULTILINE)
        lines = re.findall(r"^ +([0-9a-f]+):\t(.*)$", text, re.MULTILINE)
        inlined = {innermost or outer for innermost, outer in frames}
        yield Function(name, inlined, {int(at, 16): instruction for at, instruction in lines})


def main(path: str) -> int:
    functions, failures = list(kernel_functions(path)), 0
    for job, name, inlined in KERNELS:
        copies = [f for f in functions if f.name.endswith(name) and inlined in f.inlined]
        worst = min((copy.vector_share() for copy in copies), default=0)
        verdict = "ok" if worst >= LEAST_VECTOR_SHARE else "SCALAR" if copies else "NOT FOUND"
        print(
            f"{job:12} {len(copies)} compiled, at least {worst:4.0%} vector instructions: {verdict}"
        )
        failures += verdict != "ok"
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
