"""Backdoor detectors. Each runs on the marked model, an unmarked control and a backdoored control."""
