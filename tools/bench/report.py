"""Turn the lines of `measure` into the tables of docs/performance.md and the plots, and print the goals.

    python -m tools.bench.report results.jsonl

The page has a pair of markers for each section. Only the sections for which the results have anything are replaced, and
one that the page lacks is added at its end.
"""

import argparse
import json
from pathlib import Path

from tools.bench import goals, plot, tables
from tools.bench.cases import CASES
from tools.bench.results import Results
from tools.bench.workers import ROOT, Record


def markers(section: str) -> tuple[str, str]:
    return f"<!-- tools.bench.report, {section}: start -->", f"<!-- tools.bench.report, {section}: end -->"


def splice(page: str, section: str, generated: str) -> str:
    start, end = markers(section)
    if start not in page and end not in page:
        page = f"{page.rstrip()}\n\n{start}{end}\n"
    before, _, rest = page.partition(start)
    if page.count(start) != 1 or page.count(end) != 1 or end not in rest:
        raise ValueError(f"the page must have {start} once, and then {end} once")
    return f"{before}{start}\n\n{generated}\n\n{end}{rest.partition(end)[2]}"


def read(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        try:
            records += [dict(json.loads(line))] if line.strip() else []
        except (TypeError, ValueError):
            raise ValueError(f"line {number} of {path} is not a JSON object") from None
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path, help="a later run replaces an earlier one at the same shape")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="plots go beside it")
    args = parser.parse_args()
    try:
        results = Results(record for path in args.results for record in read(path))
        if not (sections := dict(tables.sections(results))) and not results.machines(list(CASES)):
            raise ValueError("no line has a time and a card; pass the results of tools.bench.measure")
        page = args.page.read_text(encoding="utf-8") if args.page.exists() else "# Performance\n"
        for name, text in sections.items():
            if name in plot.BY_SECTION:
                plot.draw(results, plot.BY_SECTION[name], args.page.with_name(f"{name}.png"))
                text += f"\n\n![The speed-up at each shape]({name}.png)"
            page = splice(page, name, text)
        args.page.write_text(page, encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(tables.markdown(goals.HEADER, goals.rows(results)))
    if failed := tables.failures([*results.failures(), *results.lost]):
        print("", tables.markdown(["case", "who failed", "calls", "first shape", "why"], failed), sep="\n")


if __name__ == "__main__":
    main()
