"""The cost model beside calls that were timed on cards: `python -m benchmarks.cost ROWS.jsonl`."""
