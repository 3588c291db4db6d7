"""Run seeded calls and small models on the simulator, and check each call against its exact result.

It goes on after an abort, and a second run with the same journal continues where the first stopped. Exits with 1 if
a case did not pass.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from tests.campaign.cases import all_cases
from tests.campaign.journal import Journal, write_ledger
from tests.campaign.runner import run_cases
from tico import TicoError
from tico.program.ledger.confirmed import FILE, entries
from tico.program.target import ARCHITECTURES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="run only these cases, as 'pool/*'")
    parser.add_argument("--journal", type=Path, default=Path("generated/campaign.jsonl"))
    parser.add_argument("--arch", choices=ARCHITECTURES, help="one chip; two campaigns can share a journal")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of random models")
    parser.add_argument("--again", choices=["failed", "all"], help="also run these cases of the journal")
    parser.add_argument("--seconds", type=float, default=1800, help="a case that takes longer counts as a hang")
    parser.add_argument("--write", action="store_true", help="then add what the journal confirms to the ledger")
    options = parser.parse_args()
    journal = Journal(options.journal)

    def is_due(arch, case):
        earlier = journal.records.get((arch, case.name))
        is_repeated = options.again == "all" or (options.again and earlier and earlier["status"] != "passed")
        return any(fnmatchcase(case.name, pattern) for pattern in options.patterns) and (not earlier or is_repeated)

    for arch in [options.arch] if options.arch else ARCHITECTURES:
        cases = [case for case in all_cases(arch, options.scale) if is_due(arch, case)]
        for place, record in enumerate(run_cases(cases, arch, journal, options.seconds), 1):
            print(f"{arch} {place}/{len(cases)} {record['case']}: {record['status']} {record['detail']}", flush=True)
    journal = Journal(options.journal)  # with what another campaign has added
    print("\n".join(journal.summary()))
    if options.write:
        write_ledger(journal.added_to(entries()), FILE)
    return any(record["status"] != "passed" for record in journal.records.values())


try:
    sys.exit(main())
except TicoError as error:
    sys.exit(f"Error: {error}")
