"""What went wrong with a request, read from its message.

s3dlio's errors have no types, so the other libraries' adapters word theirs as it does.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from raydlio.storage.base import ONE_WRITER


@dataclass(frozen=True)
class Cause:
    pattern: str
    summary: str
    hint: str
    transient: bool = False


MISSING = Cause(
    r"NoSuchKey|BlobNotFound|service error: NotFound|[Oo]bject not found|^HTTP 404$",
    "the object is missing",
    "Check the bucket and the prefix, or run `raydlio datagen` with this workload.",
)
PAST_THE_END = Cause(r"InvalidRange|HTTP 416", "the range is past the object's end", "")
NO_UPLOAD = Cause(
    r"NoSuchUpload",
    "the upload was aborted by someone else",
    "Check the bucket's lifecycle rules, and that nothing cleans this prefix during the job.",
)
RACE = Cause(
    r"InvalidBlockList",  # Azure drops all other blocks of a name when one writer finishes.
    "another writer finished it first",
    ONE_WRITER,
)
DENIED = Cause(
    r"AccessDenied|Authorization\w*(Failure|Mismatch)|PermissionDenied|HTTP 40[13]",
    "access is denied",
    "Check the keys, and that their policy allows this on the bucket and the prefix.",
)
UNREACHABLE = Cause(
    r"client error \(Connect\)|[Cc]onnection refused|dns error",
    "the endpoint cannot be reached",
    "Check the endpoint's scheme, host and port (AWS_ENDPOINT_URL), that the server runs, and "
    "that no firewall stands between it and this host.",
    transient=True,
)
LATE = Cause(
    r"timed out|RequestTimeout|HTTP 408",
    "the server did not answer in time",
    "Check the server's load and the network, or lower reader.read_threads.",
    transient=True,
)
_CHECK_THE_PATH = "Check the server's log, and any proxy or load balancer in front of it."
_UNKNOWN = Cause("", "the request failed", _CHECK_THE_PATH, transient=True)

# The first that matches wins.
_CAUSES = (
    Cause(
        r"backend is not enabled",
        "this build of s3dlio lacks that store",
        "Install s3dlio from its wheel on every host, or build it with `full-backends`.",
    ),
    Cause(
        r"no credentials found in chain|no providers in chain|Unable to locate credentials",
        "no credentials were found",
        "Put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the launching machine's .env, set "
        "AWS_PROFILE to a profile that every host has, or give the hosts a role. For a public "
        "bucket, set AWS_NO_SIGN_REQUEST=true.",
    ),
    Cause(
        r"Google's credentials file is not",
        "a file is missing",
        "Files are not sent: put it at that absolute path on every host. To use the hosts' own "
        "service account, unset the variable where you launch.",
    ),
    Cause(
        r"Google's credentials file",
        "Google's credentials cannot be read",
        "Download or create it again with gcloud, and let the user who runs Ray read it.",
    ),
    Cause(
        r"Google's credentials: Your default credentials were not found",
        "Google's credentials are missing",
        "Set GOOGLE_APPLICATION_CREDENTIALS to a key file that every host has, or give the hosts "
        "a service account. For a public bucket, set GOOGLE_SKIP_SIGNATURE=true.",
    ),
    Cause(
        r"Google's credentials: Executables need",
        "Google's credentials come from a program, which may not run",
        "If you trust that program, add -x GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES=1.",
    ),
    Cause(
        r"Google's credentials: .*impersonated credentials",
        "Google did not let this identity act as the service account",
        "Grant it roles/iam.workloadIdentityUser on that service account.",
    ),
    Cause(
        r"Google's credentials: .*(File .* was not found|subject.token|[Ee]xecutable)",
        "this host has no token to exchange for Google's",
        "The file, URL or program under credential_source in the credentials file must give a "
        "token on every host.",
    ),
    Cause(
        r"Google's credentials|GCS error: .*(token request|service account|credential)",
        "Google's credentials were refused",
        "Check that the key or the login is still valid. With workload identity federation, check "
        "the file's audience, and that its provider accepts this host's token.",
    ),
    Cause(
        r"Google's token service",
        "Google's token service failed",
        "Check that this host reaches it, or its metadata server.",
        transient=True,
    ),
    Cause(
        r"NoSuchBucket|ContainerNotFound|InvalidBucketName",
        "the bucket does not exist",
        "Check its name and the endpoint, or create it: raydlio creates no buckets.",
    ),
    NO_UPLOAD,
    RACE,
    Cause(
        r"SecondLevelDomainForbidden|PathStyleDomainForbidden|[Vv]irtual.host(ed style| domain)",
        "the store takes only virtual-hosted addresses",
        "Set AWS_S3_ADDRESSING_STYLE=virtual, and name the endpoint's host without the bucket.",
    ),
    MISSING,
    PAST_THE_END,
    Cause(
        r"InvalidAccessKeyId",
        "the server does not know the access key",
        "Check AWS_ACCESS_KEY_ID, and that AWS_ENDPOINT_URL names the server that issued it.",
    ),
    Cause(
        r"SignatureDoesNotMatch",
        "the secret key is wrong",
        "Check AWS_SECRET_ACCESS_KEY. If it is right, a proxy may be changing the host or path.",
    ),
    Cause(
        r"ExpiredToken|InvalidToken|AuthenticationFailed",
        "the token is expired or wrong",
        "Renew AWS_SESSION_TOKEN (on Azure, S3DLIO_AZURE_SAS_TOKEN), or unset it.",
    ),
    Cause(
        r"RequestTimeTooSkewed",
        "this host's clock is too far from the server's",
        "Synchronize the clocks.",
    ),
    Cause(
        r"PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint|HTTP 301",
        "the bucket is in another region",
        "Set AWS_REGION to the bucket's region.",
    ),
    Cause(
        r"TemporaryRedirect|HTTP 30\d|too many redirects|error following redirect",
        "the server's redirect was not followed",
        "Set S3DLIO_FOLLOW_REDIRECTS=1, or name the endpoint that it redirects to.",
    ),
    DENIED,
    Cause(
        r"CA bundle",
        "the CA bundle cannot be used",
        "AWS_CA_BUNDLE must name a PEM file that exists on every host.",
    ),
    Cause(
        r"invalid peer certificate",
        "the server's certificate is not trusted",
        "Set AWS_CA_BUNDLE to its CA's PEM file, and use a host name that the certificate lists.",
    ),
    Cause(
        r"runtime task crashed|No CA certificates were loaded",
        "the client library crashed",
        "It does so on a host with no CA certificates, even over plain HTTP: install the package "
        "ca-certificates there, or set SSL_CERT_FILE.",
    ),
    Cause(
        r"corrupt message|InvalidContentType",
        "the endpoint does not speak TLS",
        "Use http:// for this port, or the server's TLS port.",
    ),
    Cause(
        r"[Cc]redential(?!=)",
        "the credentials are missing or were refused",
        "Set the store's variables in the launching machine's .env.",
    ),
    Cause(
        r"QuotaExceeded|StorageFull|InsufficientStorage|HTTP 507",
        "the store is full",
        "Free some space, or have the quota raised.",
    ),
    Cause(
        r"BlockCountExceedsLimit|BlockListTooLong|Part number must be",
        "the object has too many parts",
        "Raise S3DLIO_MULTIPART_PART_SIZE_MB.",
    ),
    Cause(
        r"SlowDown|ServiceUnavailable|ServerBusy|TooManyRequests|Throttl|HTTP (503|429)",
        "the server is overloaded or throttling (503 or 429)",
        "Lower reader.read_threads or the number of ranks, or check the server's limits.",
        transient=True,
    ),
    Cause(r"NotImplemented|HTTP 501", "the server does not support this request", _CHECK_THE_PATH),
    Cause(
        r"InternalError|OperationAborted|HTTP 5\d\d",
        "the server failed",
        _CHECK_THE_PATH,
        transient=True,
    ),
    UNREACHABLE,
    Cause(r"minimum throughput", "the transfer stalled", _CHECK_THE_PATH, transient=True),
    LATE,
    Cause(
        r"response body|range body|response error",
        "the answer was cut short",
        _CHECK_THE_PATH,
        transient=True,
    ),
    Cause(r"dispatch failure", "the connection broke", _CHECK_THE_PATH, transient=True),
    Cause(
        r"HTTP (200|40[045])",
        "the endpoint does not answer as an object store",
        "Check the scheme, the port and the path of AWS_ENDPOINT_URL.",
    ),
    Cause(r"service error|[Ii]nvalid", "the request was refused", _CHECK_THE_PATH),
)

# Names are the user's text: a key may well be called `NoSuchKey`.
_NAMES = re.compile(r"\b(?:s3|az|gs|https?)://[^\s)]*|\b(?:bucket|prefix) '[^']*'")
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE|S3|S3DLIO)_.*(KEY|SECRET|TOKEN|PASSWORD)")
_SIGNED = re.compile(r"(?i)\b(signature|sig|credential|security-token)=[^\s&,)]+")
# s3dlio's own advice follows a dash, and is a guess; the HTTP status follows one too.
_ADVICE = re.compile(r" — (?!HTTP \d).*?(?= — HTTP \d|$)", re.DOTALL)


def diagnose(message: str, uri: str) -> Cause:
    text = _NAMES.sub("", _ADVICE.sub("", message.replace(uri, "")))
    text = re.sub(r"(^|rejected: )(?=\d{3}\b)", r"\1HTTP ", text)  # Azure's statuses come bare.
    return next((cause for cause in _CAUSES if re.search(cause.pattern, text)), _UNKNOWN)


def detail(message: str, uri: str) -> str:
    """The library's message, without secrets and without what raydlio's own says already."""
    message = _ADVICE.sub("", message).rpartition(f"{uri} failed: ")[2]
    for name, value in os.environ.items():
        # A shorter value is no secret, and would blank out parts of ordinary words.
        if _SECRET_NAME.match(name) and len(value := value.strip()) >= 4:
            message = message.replace(value, "***")
    return " ".join(_SIGNED.sub(r"\1=***", message).split())[:500]
