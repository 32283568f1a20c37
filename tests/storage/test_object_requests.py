import itertools
import queue
import threading

import pytest

from raydlio.errors import StorageError
from raydlio.storage.deadline import call_within, expendable
from raydlio.storage.objects import requests as object_requests
from raydlio.storage.objects.errors import MISSING, diagnose
from raydlio.storage.objects.requests import MAX_ATTEMPTS, Requests


def throttled():
    raise RuntimeError("service error: SlowDown (Please reduce your request rate.)")


def test_attempts_are_bounded_even_with_time_left(monkeypatch):
    monkeypatch.setattr(object_requests, "_FIRST_PAUSE_S", 0)
    retries = []

    requests = Requests("", 3600, lambda: retries.append(1))
    with pytest.raises(StorageError, match=f"{MAX_ATTEMPTS} attempts"):
        requests.send("read", "s3://b/k", throttled)
    assert len(retries) == MAX_ATTEMPTS - 1


def test_a_listing_that_keeps_failing_gets_no_more_time_than_a_read():
    requests = Requests("", 0.3, lambda: None)
    with pytest.raises(StorageError, match=r"\([1-3] attempts? in"):
        requests.send("list", "s3://b/", throttled, deadlines=10_000)


@pytest.mark.parametrize(
    "message",
    [
        "S3 GET for s3://b/a NoSuchKey failed: service error: SlowDown (wait)",
        "list_objects_v2 failed for bucket 'b' prefix 'a NoSuchKey': service error: SlowDown (x)",
        "dispatch failure (error sending request for url (http://h/b/a%20NoSuchKey): reset)",
    ],
)
def test_a_name_is_not_taken_for_a_cause(message):
    cause = diagnose(message, "s3://b/a NoSuchKey")
    assert cause is not MISSING
    assert cause.transient


@pytest.mark.parametrize(
    ("message", "summary"),
    [
        ("404", "object is missing"),
        ("404: <Error><Code>ContainerNotFound</Code></Error>", "bucket does not exist"),
        ("Azure credential mode sas was used and the request was rejected: 403", "denied"),
        ("503", "throttling"),
    ],
)
def test_azures_bare_statuses_are_understood(message, summary):
    assert summary in diagnose(message, "az://account/container/key").summary


def test_a_late_answer_never_reaches_the_next_call():
    release = threading.Event()
    with pytest.raises(TimeoutError):
        call_within(0.01, release.wait)
    release.set()
    assert [call_within(60, str, number) for number in range(3)] == ["0", "1", "2"]


def test_an_expendable_thread_makes_its_own_request():
    requests = Requests("", 60, lambda: None)
    assert requests.send("read", "s3://b/k", threading.get_ident) != threading.get_ident()
    with expendable(pytest.fail):
        assert requests.send("read", "s3://b/k", threading.get_ident) == threading.get_ident()
    assert requests.send("read", "s3://b/k", threading.get_ident) != threading.get_ident()


@pytest.mark.parametrize(
    ("first_failures", "cause"), [(0, "did not answer in time"), (1, "throttling")]
)
def test_a_request_that_an_expendable_thread_is_stuck_in_is_named(first_failures, cause):
    reported, attempts = queue.SimpleQueue(), itertools.count()

    def get():
        return throttled() if next(attempts) < first_failures else reported.get()

    with expendable(reported.put):
        error = Requests("", 0.5, lambda: None).send("read", "s3://b/k", get)
    assert "cannot read s3://b/k" in error.message
    assert cause in error.message
