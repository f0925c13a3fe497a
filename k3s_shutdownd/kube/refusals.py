"""What an answer other than success means."""

import json
import re
from collections.abc import Mapping

from k3s_shutdownd.model.errors import ApiError, ApiRefusedError, ApiUnavailableError, DisruptionBudgetError

_LONGEST_RETRY_AFTER = 60


def error_from(status: int, headers: Mapping[str, str], body: bytes) -> ApiError:
    try:
        answer = json.loads(body)
        message = str(answer["message"])
        causes = [str(each["message"]) for each in answer.get("details", {}).get("causes", ()) if status == 429]
    except (ValueError, KeyError, TypeError, AttributeError):
        message, causes = body[:200].decode(errors="replace").strip(), []
    error = _classify(status, " ".join([message, *causes]))
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        error.retry_after = min(int(seconds), _LONGEST_RETRY_AFTER)
    return error


def _classify(status: int, message: str) -> ApiError:
    # A webhook may refuse an eviction in the same way, as KubeVirt's does while a machine migrates.
    if status == 429 and ("disruption budget" in message or "admission webhook" in message):
        counts = re.search(r"needs (\d+) healthy pods and has (\d+)", message)
        pods_short = int(counts[1]) - int(counts[2]) + 1 if counts else None
        return DisruptionBudgetError(message, permanent=False, pods_short=pods_short)
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return DisruptionBudgetError(message, permanent=True)
    # A webhook that is down, or says no, stops only the requests that it applies to.
    if "failed calling webhook" in message or "admission webhook" in message:
        return ApiRefusedError(status, message)
    if status in (401, 429) or status >= 500:
        return ApiUnavailableError(f"{status} {message}")
    return ApiRefusedError(status, message)
