"""What an answer other than success means."""

import json
from collections.abc import Mapping

from k3s_shutdownd.model.errors import ApiError, ApiRefusedError, ApiUnavailableError, DisruptionBudgetError

_LONGEST_RETRY_AFTER = 60


def error_from(status: int, headers: Mapping[str, str], body: bytes) -> ApiError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = body[:200].decode(errors="replace").strip()
    error = _classify(status, message)
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        error.retry_after = min(int(seconds), _LONGEST_RETRY_AFTER)
    return error


def _classify(status: int, message: str) -> ApiError:
    # A webhook may refuse an eviction in the same way, as KubeVirt's does while a machine migrates.
    if status == 429 and ("disruption budget" in message or "admission webhook" in message):
        return DisruptionBudgetError(message, permanent=False)
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return DisruptionBudgetError(message, permanent=True)
    # A webhook that is down, or says no, stops only the requests that it applies to.
    if "failed calling webhook" in message or "admission webhook" in message:
        return ApiRefusedError(status, message)
    if status in (401, 429) or status >= 500:
        return ApiUnavailableError(f"{status} {message}")
    return ApiRefusedError(status, message)
