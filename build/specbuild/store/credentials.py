"""Opens each kind of store with the endpoint and the credentials that its cloud's own tools would use."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, LocalStore, S3Store

from specserve.references import Reference

Store = S3Store | GCSStore | AzureStore | LocalStore


def open_store(reference: Reference, writing: bool) -> Store:
    if reference.scheme == "file":
        return LocalStore(Path("/", reference.path), mkdir=writing)
    return {"s3": _s3, "gs": _gcs, "az": _azure}[reference.scheme](reference)


def _common(reference: Reference, endpoint: str | None, **client: Any) -> dict[str, Any]:
    # The default of 30 seconds for a whole request is too short for a piece of a file on a slow link.
    client |= {"timeout": timedelta(minutes=5), "allow_http": (endpoint or "").startswith("http://")}
    retries = {"max_retries": 6, "retry_timeout": timedelta(minutes=2)}
    return {"prefix": reference.path or None, "client_options": client, "retry_config": retries}


def _s3(reference: Reference) -> Store:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))  # boto3 itself reads only AWS_DEFAULT_REGION
    if session.get_credentials() is None:
        raise LookupError("no AWS credentials were found")
    found = session.client("s3").meta
    authority = os.environ.get("AWS_CA_BUNDLE")
    trust = {"root_certificate": Path(authority).read_bytes()} if authority else {}
    return S3Store(
        reference.bucket,
        endpoint=found.endpoint_url,
        region=session.region_name or "us-east-1",
        # boto3 hands out temporary credentials until ten minutes before they end.
        credential_provider=Boto3CredentialProvider(session, ttl=timedelta(minutes=10)),
        **_common(reference, found.endpoint_url, **trust),
    )


def _gcs(reference: Reference) -> Store:
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/devstorage.read_write"])
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST")
    return GCSStore(
        reference.bucket,
        config={"base_url": endpoint} if endpoint else None,
        credential_provider=GoogleCredentialProvider(credentials),
        **_common(reference, endpoint),
    )


def _azure(reference: Reference) -> Store:
    given = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    parts = {key.strip().lower(): value for key, _, value in (part.partition("=") for part in given.split(";"))}

    def setting(part: str, *variables: str) -> str | None:
        return parts.get(part) or next(filter(None, (os.environ.get(f"AZURE_STORAGE_{v}") for v in variables)), None)

    account = setting("accountname", "ACCOUNT", "ACCOUNT_NAME")
    endpoint = setting("blobendpoint", "SERVICE_ENDPOINT", "ENDPOINT")
    if not account:
        raise LookupError("no storage account is named")
    if not endpoint and (suffix := parts.get("endpointsuffix")):
        endpoint = f"https://{account}.blob.{suffix}"
    options = _common(reference, endpoint)
    if endpoint:
        options["endpoint"] = endpoint
    if key := setting("accountkey", "KEY", "ACCOUNT_KEY"):
        options["account_key"] = key
    elif signature := setting("sharedaccesssignature", "SAS_TOKEN"):
        options["sas_key"] = signature
    else:
        from obstore.auth.azure import AzureCredentialProvider

        options["credential_provider"] = AzureCredentialProvider()
    return AzureStore(reference.bucket, account_name=account, **options)
