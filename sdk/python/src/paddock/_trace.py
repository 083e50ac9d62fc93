"""Names the caller's OpenTelemetry span in a call's headers, if that library is installed."""

import sys


def headers() -> dict[str, str]:
    found: dict[str, str] = {}
    # A program that has not imported the library has no span, and need not pay for the import.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(found)
    return found
