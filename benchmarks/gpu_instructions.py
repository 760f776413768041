"""Counts the instructions in the lean decode kernel's compiled main loop: `python -m benchmarks.gpu_instructions`.

It needs nvcc and cuobjdump, which Triton's package has, but no GPU. A turn of the loop is one tile of 32 keys and
values of 128 channels, for a group of 4 heads. The exit status is 1 if a loop is too long or spills.
"""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "csrc"
# The same count for a kernel that was written for this one shape, with no option and no check. nvcc 13.0, sm_90.
SINGLE_SHAPE = {"bf16": 512, "q8_0": 597, "q4_0": 570, "rot4": 920}
MOST_RATIO = 1.2
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+ )?([^;]+);")


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    def count(self, *names: str) -> int:
        return sum(re.split(r"[. ]", text)[0] in names for text in self.instructions)


def cuobjdump() -> str | None:
    triton = importlib.util.find_spec("triton")
    folders = [f"{folder}/backends/nvidia/bin" for folder in triton.submodule_search_locations or ()] if triton else []
    return shutil.which("cuobjdump") or shutil.which("cuobjdump", path=":".join(folders))


def main_loop(code: str, quantized: bool) -> Loop:
    """The shortest stretch, from a branch back to its target, that waits for copies and does both products."""
    lines = [(int(address, 16), text.strip()) for address, text in INSTRUCTION.findall(code)]
    branches = [(at, re.match(r"BRA\b.*0x([0-9a-f]+)$", text)) for at, text in lines]
    loops = [Loop([text for at, text in lines if int(to[1], 16) <= at <= end]) for end, to in branches if to]
    needed = ["DEPBAR", "LDGSTS", "HMMA", "MOVM", *["IMMA"] * quantized]
    return min((loop for loop in loops if all(map(loop.count, needed))), key=lambda loop: len(loop.instructions))


def main_loops(binary: Path) -> dict[str, Loop]:
    """By format, from an object file or a library."""
    members = re.search(r"enum class Format .*\{(.*)\}", (SOURCE / "core/formats/format.h").read_text())
    assert members is not None
    names = [member.strip()[1:].lower() for member in members[1].split(",")]
    dump = subprocess.run([str(cuobjdump()), "-sass", binary], capture_output=True, text=True, check=True).stdout
    loops = {}
    for code in dump.split("Function : ")[1:]:
        if found := re.match(r"\S*lean_kernelILi128ELi1ENS\w*?FewFormatsIL\w*?FormatE(\d+)E", code):
            name = names[int(found[1])]
            loops[name] = main_loop(code, quantized=name not in ("f16", "bf16"))
    return {name: loops[name] for name in names if name in loops}


def faults(loops: dict[str, Loop]) -> list[str]:
    found = [f"{name} spills in its loop" for name, loop in loops.items() if loop.count("LDL", "STL")]
    for name, count in SINGLE_SHAPE.items():
        if len(loops[name].instructions) > MOST_RATIO * count:
            found.append(f"{name} has more than {MOST_RATIO} times {count} instructions")
    return found


def main() -> None:
    if not (shutil.which("nvcc") and cuobjdump()):
        raise SystemExit("this benchmark needs nvcc, and cuobjdump on the PATH or in Triton's package")
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "plain.cubin")
        flags = ["-std=c++20", "-O3", "-fmad=false", "-arch=sm_90", "-cubin", f"-I{SOURCE}"]
        subprocess.run(["nvcc", *flags, SOURCE / "cuda/lean/plain.cu", "-o", binary], check=True)
        loops = main_loops(binary)
    print("format  instructions  spills  over the single-shape kernel's")
    for name, loop in loops.items():
        ratio = f"{len(loop.instructions) / SINGLE_SHAPE[name]:.2f}" if name in SINGLE_SHAPE else ""
        print(f"{name:6}  {len(loop.instructions):12}  {loop.count('LDL', 'STL'):6}  {ratio}")
    if found := faults(loops):
        raise SystemExit("; ".join(found))


if __name__ == "__main__":
    main()
