"""Many runs: composing settings, starting workers, tracking, searching and comparing."""
