"""Reading secrets from Key Vault, as a node's managed identity."""

import os

from rollyard.core.errors import InputError, LostError
from rollyard.core.libraries import require_extra


def read_secrets(url: str, names: dict[str, str], identity: str) -> dict[str, str]:
    """From each variable's name in the vault, to its value."""
    require_extra("azureml", "The job's image", "azure", "azure.identity", "azure.keyvault")
    from azure.core.exceptions import AzureError, ClientAuthenticationError
    from azure.identity import ManagedIdentityCredential
    from azure.keyvault.secrets import SecretClient

    client_id = identity or os.environ.get("DEFAULT_IDENTITY_CLIENT_ID")
    vault = SecretClient(url, ManagedIdentityCredential(client_id=client_id), retry_status=10)
    values = {}
    for variable, name in names.items():
        try:
            values[variable] = vault.get_secret(name).value or ""
        except AzureError as error:
            status, said = getattr(error, "status_code", None), " ".join(str(error).split())
            if status == 404:
                raise InputError(
                    f"{url} has no secret {name}, for {variable}. Add it, or give another name "
                    "in the pool's `secrets`."
                ) from None
            if status == 403 or isinstance(error, ClientAuthenticationError):
                raise InputError(
                    f"The compute cannot read {name} in {url}. It needs a managed identity with "
                    f"the role Key Vault Secrets User. {said}"
                ) from None
            raise LostError(f"The vault {url} does not answer. {said}") from None
    return values
