"""Recognising passwords and tokens in a text or a config, and masking them.

`core/errors.py` imports this module, so it runs on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import enum
import functools
import json
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

MASK = "***"
VARIABLE = re.compile(r"\$\{env:(\w+)\}")
SHORTEST = 4
"""The length of the shortest secret that is masked. Masking every "1" would protect nothing."""


class Syntax(enum.Enum):
    """What kind of text is searched. That decides what an unquoted word after `password` is."""

    VALUE = "a value in a config"
    MESSAGE = "an error or a log line"
    SETTINGS = "a config file or a shell script"
    SOURCE = "source code"
    PROSE = "any other file"

    @property
    def is_file(self) -> bool:
        return self not in (Syntax.VALUE, Syntax.MESSAGE)


class Secret(NamedTuple):
    """The position of a secret in a text."""

    start: int
    end: int
    name: str
    """The name that the text gives the secret, such as `password`."""


class SecretSetting(NamedTuple):
    """A value in a config that is a secret, or contains some."""

    path: tuple[str | int, ...]
    text: str
    secrets: list[Secret]

    @property
    def values(self) -> list[str]:
        return [self.text[secret.start : secret.end] for secret in self.secrets]

    @property
    def masked(self) -> str:
        return replaced(self.text, self.secrets, [MASK] * len(self.secrets))


# Names

_QUALIFIERS = r"(?:_(?:\d+|prod|production|dev|test|staging|value|str|string|b64|base64|hex))*"
_ALWAYS_SECRET = re.compile(
    r"(?:pass_?(?:word|wd|phrase|code)s?|(?:^|_)(?:pwd|pw)|^pass"
    r"|(?:db|user|admin|root|smtp|mail|ftp|proxy|redis|sql|pg|postgres|mongo|mqtt|auth)_?pass"
    r"|(?:api|access|secret|private|account|app|auth|licen[cs]e|signing|subscription)_?keys?"
    r"|(?:api|access|auth|bearer|refresh|session|sas|bot|hf|github|gitlab|slack)_?tokens?"
    r"|(?:client|api|app|access|jwt|consumer|shared|webhook)_?secrets?"
    rf"|^(?:proxy_)?authorization|auth_string){_QUALIFIERS}$"
)
_OFTEN_SECRET = re.compile(
    rf"(?:^|_)(?:secrets?|token|auth|credentials?|creds|cookie){_QUALIFIERS}$"
)
_RARELY_SECRET = re.compile(rf"(?:^|_)(?:keys?|tokens){_QUALIFIERS}$|^(?:sig|x_amz_signature)$")
_NEVER_SECRET = re.compile(
    r"^(?:use|has|is|no|require|requires|ask|show|hide|max|min|num|n)_"
    r"|(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|image|next|page)_tokens?$"
    r"|(?:^|_)(?:input|output|continuation|base|quote|player|reward)_tokens?$"
    r"|(?:^|_)(?:cache|sort|public|pub|partition|primary|object|s3|row|rng|idempotency)_keys?$"
)
# A way of signing in, an address on a blockchain, a tokenizer's marker, or a relative path.
_PUBLIC = re.compile(r"(?i)oauth2?|anonymous|0x[\da-f]{40}|\[.*\]|\{.*\}|[a-z_]+(?:/[a-z_]+)+")
_MAY_BE_A_QUANTITY = re.compile(r"(?:^|_)(?:pw|pass)(?:_|$)|s$")
_ACCESS_NUMBER = re.compile(
    r"(?:^|_)(?:secret|token|key|pass|pin|auth|cred|credential|licen[cs]e|session|user|port|pid)"
    rf"(?:_(?:id|number|code))?{_QUALIFIERS}$"
)


@functools.lru_cache(maxsize=1024)
def words_of(name: str) -> str:
    """Convert a name to snake case: `dbPassword2` and `DB-PASSWORD-2` give `db_password_2`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z]{2})(?=\d+$)", "_", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def always_names_a_secret(name: str) -> bool:
    words = words_of(name)
    return bool(_ALWAYS_SECRET.search(words)) and not _NEVER_SECRET.search(words)


def is_access_number(name: str, value: object) -> bool:
    """Whether a value is a number such as a PIN or a port. The name's last word decides."""
    is_long = isinstance(value, str) and len(value) >= 3 and value.isdigit()
    if not (is_long or (type(value) is int and value >= 100)):
        return False
    return always_names_a_secret(name) or bool(_ACCESS_NUMBER.search(words_of(name)))


def looks_random(text: str) -> bool:
    """Whether a text is like a generated key: long, unbroken, with digits among its letters."""
    is_one_piece = re.fullmatch(r"[A-Za-z0-9+/_.=%-]{16,}", text)
    if is_one_piece and re.match(r"(?:sk|tok)[_-].*\d", text):
        return True
    return bool(is_one_piece) and any(
        len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", part)) >= 4 for part in re.split(r"[/_.]", text)
    )


def _is_secret(name: str, value: str) -> bool:
    """Whether a setting of this name and value is a secret. The name's last word decides."""
    kind = _kind_of(name)
    if kind is None or _NOT_A_LITERAL.search(value):
        return False
    if kind is _RARELY_SECRET:
        return looks_random(value)
    return kind is _ALWAYS_SECRET or not _is_ordinary(value)


@functools.lru_cache(maxsize=1024)
def _kind_of(name: str) -> re.Pattern[str] | None:
    """Return the pattern that says how often a setting of this name is a secret, if ever."""
    words = words_of(name.rpartition(".")[2] if name.count(".") > 1 else name)
    kinds = (_ALWAYS_SECRET, _OFTEN_SECRET, _RARELY_SECRET)
    found = next((kind for kind in kinds if kind.search(words)), None)
    return None if _NEVER_SECRET.search(words) else found


def _is_secret_number(name: str, value: int) -> bool:
    """Whether a number is a secret, as in `password: 1234` but not `api_tokens: 4096`."""
    if value < 100 or not always_names_a_secret(name):
        return False
    return not _MAY_BE_A_QUANTITY.search(words_of(name))


def _is_ordinary(value: str) -> bool:
    """Whether a value is one or two short words or numbers, like a game's `secret`."""
    if _PUBLIC.fullmatch(value):
        return True
    if re.search(r"(?i)secret|token|passw|^(?:tok|sk|key)[_-]", value):
        return False
    short = r"(?:[^\W\d_]{1,8}|[\d.]{1,7})"
    return len(value) < 6 or bool(re.fullmatch(rf"{short}(?:[ _/,-]+{short})?", value))


# Values

_FILLER = "\ue000"
"""The stand-in for each character of `${env:NAME}`, whose colon would read as a URL's."""
_NOT_A_LITERAL = re.compile(
    rf"{_FILLER}|\$\{{env:\w+\}}|^[\s*?#.-]*$|^(?i:true|false|yes|no|on|off|none|null|nil)$"
    r"|^(?:<.*>|\{[\w.]*[a-z_]\}|\$\{.*\})$|^[a-z][a-z0-9+]*://"
    r"|^(?:~|\.\.?)/|^/[a-z_.-]+/[\w./-]+$"
    r"|^[\w./-]+\.(?:json|ya?ml|toml|ini|cfg|txt|pem|key|p12|env|lic|pickle)$"
)
# In a file, what follows `password` may also be a template's slot, or an example.
_STAND_IN = re.compile(
    r"^[$<{(\[!*&@|>`]*$|^(?:\$[({A-Za-z_]\w*$|\$[({]|%[s(]|%\w+%$|[<{\[`]|!\w+$|\*\w+$|ENC\[)|\{\w*\}|\{\{"
    r"|\.\.\.|^[A-Z]+(?:_[A-Z]+)+$|(?i:^x+$|xxxx|^your|example|placeholder|dummy|redacted|_here$)"
    r"|(?i:^(?:change.?me|todo|required|optional|string|str|text)$)"
)
_EXAMPLE_WORD = re.compile(
    r"(?i)(?:(?:my|the|a|some|test|fake|user|new|old|x)[ _-]?)?"
    r"(?:pass(?:w(?:or)?d|phrase)?|pwd?|secret|token|key|test|fake|foo|bar|baz|user(?:name)?|abc)"
)
_TOKENS = [
    re.compile(pattern)
    for pattern in (
        r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?![\"'])(?:\\[rn]|[\w\s+/=:,.]|-(?!-)){7,}",
        r"PuTTY-User-Key-File-\d: \S+",
        r"AGE-SECRET-KEY-1[0-9A-Z]{58}",
        r"AKIA(?<!\w....)[0-9A-Z]{16}(?<!EXAMPLE)(?![\w+/])",
        r"AIza(?<![\w+/]....)[\w-]{35}(?![\w+/-])",
        r"gh[pousr]_[A-Za-z0-9]{30,}",
        r"github_pat_\w{30,}",
        r"glpat-[\w-]{20,}",
        r"hf_(?<!\w...)(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{30,}",
        r"pn[ub]_[A-Za-z0-9]{36}",
        r"xox[abeprs]-\d[\w-]{10,}",
        r"hooks\.slack\.com/services/T\w+/B\w+/\w{20,}",
        r"sk-(?<![\w-]...)(?:(?:proj|ant)-[\w-]{20,}|[A-Za-z0-9]{32,})",
        r"sk_live_[A-Za-z0-9]{16,}",
        r"eyJ(?<!\w...)[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    )
]
_USER_INFO = re.compile(
    r"""://(?P<user>[^\s/:?#"'<>\[\\]{0,200})"""
    r"""(?::(?!\d+[/?,])(?P<secret>(?:(?!://)[^\s"/]){1,200}|[^\s"'@:]{1,200}))?"""
    rf"@(?!sha256:)(?=[\w\[/{{$%{_FILLER}])"
)
# MySQL's `user:password@tcp(host)/db`, and Oracle's `user/password@host:1521/db`.
_BARE_USER_INFO = re.compile(
    r"(?:jdbc:oracle:\w+:)?[\w.-]+[:/](?P<secret>[^\s/]+)@(?:tcp\(|(?://)?[\w.-]+(?::\d{2,5}\b|/\w))"
)
_BEARER = re.compile(r"B(?:earer|asic) +(?P<secret>(?=[A-Za-z_.-]*[\d=])[\w.~+/-]{7,}=*)")
_KEYWORDS = (
    "pass(?![aei])",
    "pw",
    "secret",
    "token",
    "key",
    "auth",
    "cred",
    "cookie",
    "sig(?!nal|ma)",
)
_ASSIGNMENT = re.compile(
    r"""(?P<rest>[\w-]{0,30})(?P<close>\\?["']\]?)?(?::[ ]*(?:str|bytes)[ |\w]{0,9}(?==))?"""
    r"""(?P<sign>[ \t]*(?:=>|[:?]?=(?!=)|:(?!:))[ \t]*|>|[ ]value=|,[ ]?|[ \t]+)"""
    r"""(?:[rbu]?(?P<quote>\\?["'])(?P<quoted>[^\n]{0,2000}?)(?P=quote)"""
    r"""|(?P<bare>\{[^\s{}][^{}\n]*\}(?=;)|[^\s"'&;<\\]{1,2000}))"""
)
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_.-"
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def secrets_in(text: str, syntax: Syntax) -> list[Secret]:
    """Return a text's secrets in order, without overlaps. `${env:NAME}` is not a secret."""
    text = VARIABLE.sub(lambda variable: _FILLER * len(variable[0]), text)
    found = [Secret(*match.span(), "token") for token in _TOKENS for match in token.finditer(text)]
    for secret in [*_in_addresses(text, syntax), *_assigned(text, syntax)]:
        if not (syntax.is_file and _is_stand_in(text[secret.start : secret.end], syntax)):
            found.append(secret)
    secrets: list[Secret] = []
    for secret in sorted(found):
        if secrets and secret.start < secrets[-1].end:
            secrets[-1] = secrets[-1]._replace(end=max(secret.end, secrets[-1].end))
        else:
            secrets.append(secret)
    return secrets


def holds_password(text: str) -> bool:
    """Whether a value has a password or token: in a URL, or in a well-known format."""
    return bool(secrets_in(text, Syntax.VALUE))


def _is_stand_in(value: str, syntax: Syntax) -> bool:
    """Whether a file has a template's slot, an example or binary data in a secret's place."""
    if _STAND_IN.search(value) or not value.isprintable() or "\ufffd" in value:
        return True
    is_example = len(value) < SHORTEST or bool(_EXAMPLE_WORD.fullmatch(value))
    return is_example and syntax is not Syntax.SETTINGS


def _in_addresses(text: str, syntax: Syntax) -> Iterator[Secret]:
    """Yield the secrets in URLs and in HTTP's `Authorization` header."""
    addresses = list(_USER_INFO.finditer(text))
    if syntax is Syntax.VALUE and (address := _BARE_USER_INFO.match(text)):
        addresses.append(address)
    for address in addresses:
        password, user = address["secret"] or "", address.groupdict().get("user") or ""
        if looks_random(user) and password in ("", "x-oauth-basic"):
            yield Secret(*address.span("user"), "token")
        elif password.strip("*") and _FILLER not in password and not user.startswith("git@"):
            yield Secret(*address.span("secret"), "password")
    for header in _BEARER.finditer(text):
        if header[0].startswith("Bearer") or header[0].endswith("="):
            yield Secret(*header.span("secret"), "token")


def _assigned(text: str, syntax: Syntax) -> Iterator[Secret]:
    """Yield the values that follow a secret's name. Only places with a keyword are searched."""
    lowered = text.lower() if text.isascii() else text.translate(_ASCII_LOWER)
    for keyword in _KEYWORDS:
        for hit in re.finditer(keyword, lowered):
            if not (match := _ASSIGNMENT.match(text, hit.end())):
                continue
            line = text[max(0, hit.start() - 120) : match.end("rest")].rpartition("\n")[2]
            name = line[len(line.rstrip(_NAME_CHARACTERS)) :]
            if not _kind_of(name):
                continue
            part = "quoted" if match["quote"] else "bare"
            value = match[part] if match["quote"] else match[part].rstrip(",)]")
            if value.count("}") > value.count("{"):
                value = value.rstrip("}")
            if value.startswith("{") and text.startswith(";", match.end()):  # as ODBC quotes
                start, value = match.start(part) + 1, value[1:-1]
            else:
                start = match.start(part)
            before = line[: len(line) - len(name)]
            if _is_secret(name, value) and _is_assignment(before, name, match, value, syntax):
                yield Secret(start, start + len(value), name.strip("-."))


def _is_assignment(
    before: str, name: str, match: re.Match[str], value: str, syntax: Syntax
) -> bool:
    """Whether the text gives `name` this value, and does not just mention the two."""
    sign, after = match["sign"].strip(), match.string[match.end() : match.end() + 200]
    if value.strip() in ("Bearer", "Basic", "Token"):  # the token itself follows
        return False
    may_be_a_word = syntax is Syntax.SETTINGS and value.isalpha()
    if syntax.is_file and not may_be_a_word and _reads_as_a_name(name, value):
        return False
    if sign == ",":
        return bool(match["quote"] and re.search(r"(?:environ\.\w+|getenv)\([\"']$", before))
    if sign == ">":
        return before.endswith("<") and after.startswith("</")
    if not sign:  # an option of a command, or a line of a netrc or of Redis's config
        if name.startswith("--"):
            return not value.startswith("-") and not (syntax.is_file and value.isalpha())
        return bool(re.search(r"\blogin \S+ $", before)) and name == "password"
    if match["quote"]:
        is_unclosed = not match["close"] and before.count(match["quote"]) % 2
        is_sentence = " " in value and not value.startswith(("Bearer ", "Basic ", "Token "))
        return not is_unclosed and not (is_sentence and syntax in (Syntax.SOURCE, Syntax.PROSE))
    if match["sign"] == "=" and (name.startswith("--") or re.search(r"(?:[?&]|=.*;) ?$", before)):
        return syntax is not Syntax.SOURCE or not re.search(r"[(\[{]", match["bare"])
    if match["sign"] == "=" and re.search(r"\b(?:host|user|dbname|port)=[^\s,]+ $", before):
        return True  # as PostgreSQL's connection strings have it
    if syntax is Syntax.SETTINGS:
        return bool(re.search(r"(?:^|[{,-]|\bexport|\bENV|\bset)\s*$", before))
    if syntax is Syntax.VALUE and sign == "=":
        return True
    is_word = not re.fullmatch(r"[^(\[]*\d[^(\[]*", value) or len(value) < 6
    return syntax in (Syntax.VALUE, Syntax.PROSE) and not is_word


def _reads_as_a_name(name: str, value: str) -> bool:
    """Whether a value is an identifier, as in `KEY = "api_key"` or `token = "identifier"`."""
    if always_names_a_secret(name):
        last_word = words_of(name).rpartition("_")[2]
        return words_of(value).endswith(last_word) and not re.search(r"\d", value)
    is_camel_case = re.fullmatch(r"[A-Z]\d?(?:[A-Z][a-z]+)+\d?", value)
    return bool(is_camel_case) or not re.fullmatch(r"(?=.*\d)\w[\w.~+/=:!@-]+", value)


# Configs

_USERS_NAMES = re.compile(r"(?:^|\.)env\.(?:metrics|action_mask)\.")
"""The sections whose keys the user names, and whose values are Rollyard's own words."""


def secret_settings(
    config: Any, path: tuple[str | int, ...] = (), name: str = ""
) -> Iterator[SecretSetting]:
    """Yield the settings that hold secrets, at any depth. `name` is the key above `config`."""
    if isinstance(config, Mapping):
        for key, value in config.items():
            yield from secret_settings(
                value, (*path, str(key)), _name_within(config, str(key), name)
            )
    elif isinstance(config, (list, tuple)):
        for index, value in enumerate(config):
            before = config[index - 1] if index else None
            is_named = isinstance(before, str) and (
                re.fullmatch(r"--[\w-]+", before)
                or (len(config) == 2 and before.lower() in ("authorization", "x-api-key"))
            )
            if not (isinstance(value, str) and value.startswith("--")):
                yield from secret_settings(value, (*path, index), str(before) if is_named else name)
            else:
                yield from secret_settings(value, (*path, index))
    elif isinstance(config, str):
        whole = [Secret(0, len(config), name)] if _is_secret(name, config.strip()) else []
        secrets = whole or secrets_in(config, Syntax.VALUE)
        if secrets and not _USERS_NAMES.search(".".join(map(str, path))):
            yield SecretSetting(path, config, secrets)
    elif type(config) is int and _is_secret_number(name, config):
        yield SecretSetting(path, str(config), [Secret(0, len(str(config)), name)])


def _name_within(mapping: Mapping[Any, Any], key: str, outer: str) -> str:
    """Return the name that describes a value, which is usually its key.

    In `{name: PASSWORD, value: x}` and `passwords: {ann: x}`, the name stands elsewhere.
    """
    if key.count(".") > 1:  # a path, as in a sweep's grid
        outer, _, key = key.rpartition(".")
    if key == "value":
        return str(mapping.get("name", outer))
    is_plural = re.search(r"(?:passwords|api_keys|tokens|secrets)$", words_of(outer))
    is_other = re.search(r"(?:file|path|dir|name|env|url|count)$", key.lower())
    return outer if is_plural and not is_other and not always_names_a_secret(key) else key


def replaced(text: str, secrets: list[Secret], stand_ins: list[str]) -> str:
    for index in reversed(range(len(secrets))):
        text = text[: secrets[index].start] + stand_ins[index] + text[secrets[index].end :]
    return text


def masked(config: Any) -> Any:
    """Return a copy of a config, or of any part of one, with MASK in place of each secret."""
    texts = {setting.path: setting.masked for setting in secret_settings(config)}

    def copy(value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, Mapping):
            return {key: copy(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        return texts.get(path, value)

    return copy(config, ())


def secret_values(config: Any) -> set[str]:
    return {value for setting in secret_settings(config) for value in setting.values}


def masked_text(text: str, known: Iterable[str] = ()) -> str:
    """Return a message with MASK for each secret that is found in it or is `known`."""
    for value in sorted(known, key=len, reverse=True):
        for form in (value, repr(value)[1:-1], json.dumps(value)[1:-1], unquote(value)):
            text = text.replace(form, MASK) if len(form) >= SHORTEST else text
    secrets = secrets_in(text, Syntax.MESSAGE)
    return replaced(text, secrets, [MASK] * len(secrets))
