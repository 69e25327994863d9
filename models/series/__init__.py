"""The GP of trend and season."""
