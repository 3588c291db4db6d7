"""What a campaign has found so far, a JSON line for each case, and the ledger and the summary that follow from it."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from math import isnan

from tico.program.ledger import Entry, kind_of
from tico.support.files import writing

ROUNDING = 2**-22
"""An error below this is float32's own rounding, and counts as this much when two errors are compared."""


def record_of(case, device, status, detail, checks=()):
    calls = [
        {"kind": kind, "error": check.kernel_error, "emulator": check.emulator_error, "failure": check.failure}
        for check in checks
        if (kind := kind_of(check.call)) is not None
    ]
    chip = {"arch": device.arch, "ttnn": device.ttnn_version}
    return {"case": case.name, **chip, "status": status, "detail": detail, "calls": calls}


class Journal:
    """Several campaigns may add to one file at once. The last record of a case is the one that counts."""

    def __init__(self, path):
        self.path, self.records = path, {}
        for line in path.read_text().splitlines() if path.exists() else ():
            with suppress(json.JSONDecodeError):  # a line that a kill cut short
                self._note(json.loads(line))

    def add(self, record):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"\n{json.dumps(record)}".encode())
        self._note(record)

    def _note(self, record):
        self.records[record["arch"], record["case"]] = record

    def entries(self):
        """The kinds that have passed, and have never failed."""
        calls = defaultdict(list)
        for record in self.records.values():
            for call in record["calls"]:
                # A model that is wrong although each call looks right confirms none of them.
                if record["status"] == "passed" or call["failure"]:
                    calls[record["arch"], record["ttnn"], call["kind"]].append(call)
        return [
            Entry(arch, ttnn, len(found), _worst(found, "error"), _worst(found, "emulator"), kind)
            for (arch, ttnn, kind), found in sorted(calls.items())
            if not any(call["failure"] for call in found)
        ]

    def added_to(self, ledger):
        """The ledger's entries and the journal's, each kind with its worst errors. One that has failed leaves."""
        records = self.records.values()
        failed = {(r["arch"], r["ttnn"], call["kind"]) for r in records for call in r["calls"] if call["failure"]}
        kinds = defaultdict(list)
        for entry in (*ledger, *self.entries()):
            kinds[entry.chip, entry.ttnn, entry.kind].append(entry)
        return [Entry(*map(max, zip(*found))) for key, found in sorted(kinds.items()) if key not in failed]

    def summary(self):
        counts, entries = Counter((arch, r["status"]) for (arch, _), r in self.records.items()), self.entries()
        lines = [f"{arch}: {count} {status}" for (arch, status), count in sorted(counts.items())]
        lines += [f"{arch}: {count} kinds confirmed" for arch, count in Counter(e.chip for e in entries).items()]
        lines += [
            f"{r['status']} on {r['arch']}: {r['case']}: {r['detail']}"
            for r in self.records.values()
            if r["status"] != "passed"
        ]
        return lines + [
            f"the emulator is an optimist on {e.chip}, with {e.emulator_error:g} for {e.kernel_error:g}: {e.kind}"
            for e in filter(is_optimistic, entries)
        ]


def is_optimistic(entry):
    return entry.kernel_error > 2 * max(entry.emulator_error, ROUNDING)


def _worst(calls, key):
    return float(f"{max((call[key] for call in calls if not isnan(call[key])), default=0):.2g}")


def write_ledger(entries, path):
    rows = [
        Entry._fields,
        *((*row[:3], f"{row.kernel_error:g}", f"{row.emulator_error:g}", row.kind) for row in entries),
    ]
    with writing(path) as file:
        file.write("".join("\t".join(map(str, row)) + "\n" for row in rows).encode())
