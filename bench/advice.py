"""Follows the report's advice in three real programs, and times `record` and `diff`."""

import argparse
import json
import random
import shutil
from pathlib import Path

from report import Round, Trial, change, header, mean, row
from run import ROOT, shell, staged
from workloads import FIRST_RUN, INPUTS, TUNABLE

# Forced into each changed file. It advises the whole pages of an array.
ADVISE = """#include <stdint.h>
#include <sys/mman.h>
#define ADVISE(p, size) madvise((void *)((uintptr_t)(p) & -4096UL), size, MADV_HUGEPAGE)
"""
ZSTD = (
    "-DZSTD_NOBENCH -DZSTD_NODICT -DZSTD_NODECOMPRESS -DZSTD_NOTRACE"
    " lib/common/*.c lib/compress/*.c"
)
ZSTD_PROGRAM = " ".join(f"programs/{n}.c" for n in ("zstdcli", "util", "timefn", "fileio*"))
# Each package's build, its arguments, and what its report says: an edit for sed, or an environment.
PROGRAMS = {
    "liblinear": (
        "g++ -O2 -g -include ../advise.h -o program"
        " -x c++ train.c linear.cpp tron.cpp -l:libblas.so.3",
        "-q -s 1 -e 1e-5 -c 10 -v 3 clicks.svm",
        r"s/\b\(x_space\|model_->w\) *= *Malloc(\(.*\), *\(.*\));/"
        r"& ADVISE(\1, sizeof(\2) * (\3));/",
        "",
    ),
    "libzstd": (
        f"cc -O2 -g -D_GNU_SOURCE -include ../advise.h -o program {ZSTD} {ZSTD_PROGRAM}",
        "-q -c --ultra -22 words.txt",
        r"s/void\* workspace = ZSTD_customMalloc(size, customMem);/& ADVISE(workspace, size);/",
        "",
    ),
    "minimap2": (
        "make -s minimap2 && mv minimap2 program",
        "-t 2 -x map-ont -w 2 genome.fa reads.fa",
        "",
        f"env {TUNABLE}:glibc.malloc.top_pad=0x4000000",
    ),
}
PAIRS, PLANTED = 40, 10
WAYS = ["changed", "run", "record"]


def timed(prefix: str, command: str, folder: Path) -> Trial:
    """The program's own time, without what `record` does once it has ended."""
    shell(f"{prefix} /usr/bin/time -o usage -f '%e %M' {command} >/dev/null", folder)
    seconds, peak = (folder / "usage").read_text().split()
    return Trial(seconds=float(seconds), peak_kib=int(peak), checksum=0)


def follow(name: str, folder: Path, rounds: int, ways: list[str]) -> None:
    build, arguments, edit, environment = PROGRAMS[name]
    changed = f"{name}-changed" if edit else name
    if edit:
        shell(f"cp -r {name} {changed}", folder)
        sources = r"-name '*.[ch]' -o -name '*.cpp'"
        shell(rf"find {changed} \( {sources} \) -exec sed -i '{edit}' {{}} +", folder)
        shell(f"grep -rq ADVISE {changed}", folder)
    builds = " ".join(f"(cd {own} && {build}) &" for own in {name, changed})
    shell(f"sh -c '{builds} wait'", folder)
    plain = f"{name}/program {arguments}"
    variants = {
        "default": ("", plain),
        "changed": (environment, f"{changed}/program {arguments}"),
        "run": (FIRST_RUN, plain),
        "record": ("./pagefit record -o profile --", plain),
    }
    variants = {way: variants[way] for way in ("default", *ways)}
    orders = (random.sample(list(variants), len(variants)) for _ in range(rounds))
    results: list[Round] = [{v: timed(*variants[v], folder) for v in order} for order in orders]
    changes = (change(results, variant) for variant in ways)
    row(name, f"{mean(results, 'default'):.2f} s", *changes)


def compare(folder: Path) -> None:
    """Two tables are read equally often, and then one a fifth more."""
    shutil.copy(ROOT / "crates/pagefit/tests/programs/tables.c", folder)
    shell("cc -O2 -g -o tables tables.c", folder)

    def rises(old: str, new: str, reads: int) -> bool:
        shell(f"./pagefit record -o {new} -- ./tables malloc 15 {reads}", folder)
        compared = shell(f"./pagefit diff --json --threshold 10 {old} {new} || true", folder)
        return bool(json.loads(compared)["exceeds_threshold"])

    rises("0", "0", 135)
    false, found = 0, 0
    for pair in range(PAIRS):
        false += rises(str(pair), str(pair + 1), 135)
        found += pair < PLANTED and rises(str(pair + 1), "planted", 162)
    print(f"\ndiff: {false} false alarms in {PAIRS}; it found {found} of {PLANTED} planted rises")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--way", dest="ways", action="append", choices=WAYS)
    parser.add_argument("names", nargs="*", default=[*PROGRAMS, "diff"])
    options = parser.parse_args()
    names = [name for name in options.names if name in PROGRAMS]
    with staged() as folder:
        (folder / "advise.h").write_text(ADVISE)
        if names:
            shell(f"./source.sh {' '.join(names)}", folder)
            header("program", "default", *(options.ways or WAYS))
        for name in names:
            for file in INPUTS.keys() & PROGRAMS[name][1].split():
                shell(f"./generate {INPUTS[file]} > {file}", folder)
            follow(name, folder, options.rounds, options.ways or WAYS)
        if "diff" in options.names:
            compare(folder)


if __name__ == "__main__":
    main()
