"""The campaign: seeded calls and small models on the simulator, from which the ledger of confirmed kinds is written."""
