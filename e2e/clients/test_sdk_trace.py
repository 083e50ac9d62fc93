"""The SDK names the caller's OpenTelemetry span in its calls."""

import subprocess
import sys

import pytest
from opentelemetry import trace
from sdk_support import FLAVOURS, open_client


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_command_is_in_the_callers_trace(cluster, flavour):
    context = trace.SpanContext(0xABC, 0xDEF, is_remote=False, trace_flags=trace.TraceFlags(trace.TraceFlags.SAMPLED))
    with open_client(flavour) as client, client.lease() as lease:
        with trace.use_span(trace.NonRecordingSpan(context)):
            lease.exec("true")
        lease.exec("true")
        first, second = (record.get("trace_id") for record in lease.trajectory() if record["kind"] == "command")
    assert first == f"{0xABC:032x}" != second


def test_it_needs_no_opentelemetry(cluster):
    code = "import sys; sys.modules['opentelemetry'] = None; import paddock; paddock.Client().pools()"
    subprocess.run([sys.executable, "-c", code], check=True)
