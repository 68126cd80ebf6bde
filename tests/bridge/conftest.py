from support.loopback import loopback_only  # noqa: F401
