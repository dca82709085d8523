"""The secret key and its derivations, the ledger of copies, and the timestamped commitment."""
