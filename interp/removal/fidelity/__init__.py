"""The fidelity card: how closely a finished twin follows its original."""
