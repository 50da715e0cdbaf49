"""`make gpu-report`: proves a GPU machine within a time limit, with no network. docs/hardware.md describes it."""
