"""Which text the masker and the anonymizer treat as a credential."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spanwarden.redaction.anonymizer import Anonymizer
from spanwarden.redaction.detection import find_credentials
from spanwarden.redaction.histories import HistoryScanner
from spanwarden.redaction.masker import Masker
from spanwarden.settings import MaskingSettings
from tests.support.span_builders import TraceBuilder, build_export_request

MASKER = Masker(MaskingSettings(), b"key")
SECRET = "Vw41k7Rr02xPq9mTn3Lz5"
CREDENTIAL_TEMPLATES = [
    '{"user": "ann", "password": "@@"}',
    '{"PassWord":"@@"}',
    '{"clientSecret" : "@@"}',
    "{'api_key': '@@'}",
    '{"api_keys": ["other-key", "@@"]}',
    '{"token": "@@"}',
    '{"headers": {"X-API-KEY": "@@"}}',
    '{"headers": {"Authorization": ["Token @@"]}}',
    '{"Authorization": "Custom @@"}',
    '{"Cookie": "theme=dark; sid=@@"}',
    '[{"name": "X-Api-Key", "value": "@@"}]',
    '[["authorization", "Token @@"]]',
    '["mysql", "--password", "@@"]',
    '{"password": "@@',
    "https://x.test/?a=1&Access_Token=@@&b=2",
    "https://x.test/?key=@@#top",
    "https://x.test/blob?sv=2024&sig=@@",
    "https://x.test/?X-Amz-Signature=@@",
    "https://x.test/?next=%2F%3Fapi_key%3D@@%26b",
    "https://x.test/?next=key%3Dsk-ant-@@",
    "authorization=Bearer%20@@",
    "\x1b[32msk-ant-@@\x1b[0m",
    "GET /\r\nx-auth-token: @@\r\nHost: x",
    "Set-Cookie: sid=@@; Path=/",
    "curl -H 'Authorization: Token @@' https://x.test",
    'curl -H "cookie: sid=@@" https://x.test',
    "curl -s -u admin:@@ https://x.test",
    "curl --user 'admin:@@' https://x.test",
    "PGPASSWORD=@@ psql",
    'export GITHUB_TOKEN="@@"',
    "DB_PASS='@@' ./run",
    "deploy --api-key @@ --force",
    "train --hf_token @@ --force",
    "deploy --s3.secret = @@",
    "mysql -u root -p@@ shop",
    "sshpass -p @@ ssh host",
    "Server=db;User Id=sa;Pwd=@@;",
    "host=db password=@@ dbname=shop",
    '{"auth": "user=bob password=@@"}',
    '{"credentials": ["read only", "user=bob password=@@"]}',
    'connect --use_auth "user=bob password=@@"',
    "postgres://app:@@#1@db/x",
    "redis://:a@b@@@db",
    "db:\n  password: @@\n",
    "<password>@@</password>",
    "Your API key: @@.",
    "my password is @@, thanks",
]
ORDINARY_TEXTS = [
    '{"max_tokens": 4096, "input_tokens": 123456, "time_to_first_token": 0.123456}',
    f'{{"page_token": "{SECRET}", "nextPageToken": "{SECRET}", "NextToken": "{SECRET}"}}',
    f"https://x.test/?pageToken={SECRET}&continuation-token={SECRET}",
    f'{{"key": "{SECRET}", "idempotency_key": "{SECRET}", "public_key": "{SECRET}"}}',
    '{"token": "Hello", "token_type": "bearer", "credentials": "include", "pass": true}',
    '{"password": {"type": "string"}, "required": ["password", "username"], "secret": null}',
    '{"text": "Enter your password:", "role": "assistant"}',
    '{"authorization": "approved", "boarding_pass": "BP123456"}',
    "Reset your password: open the link. The token is invalid.",
    "PWD=/home/ann API_KEY=$API_KEY password=[REDACTED] token = get_token()",
    "http://host:8080/users/ann@example.com mysql -p shop; docker run -u 1000:1000 -p 8080:80",
]


def list_escaped_forms(text):
    return [text, json.dumps({"a": text}), json.dumps([json.dumps({"a": text})])]


@pytest.mark.parametrize("template", CREDENTIAL_TEMPLATES)
def test_credential_is_replaced_at_any_escape_depth(template):
    text = template.replace("@@", SECRET, 1)
    masked_forms = list(map(MASKER.mask_text, list_escaped_forms(text)))

    assert SECRET not in masked_forms[0]
    assert masked_forms == list_escaped_forms(masked_forms[0])
    for form in list_escaped_forms(text):
        assert MASKER.may_contain_secret(form.encode())
        assert SECRET not in Anonymizer().anonymize_data(form)


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_value_is_not_masked(text):
    forms = list_escaped_forms(text)

    assert list(map(MASKER.mask_text, forms)) == forms


@pytest.mark.parametrize("template", CREDENTIAL_TEMPLATES)
def test_credential_is_found_between_ordinary_keys_and_in_any_message(template):
    ordinary_text = f'{{"nextPageToken": "{SECRET[::-1]}"}} max_token=123456 '
    text = template.replace("@@", SECRET, 1)
    contents = [ordinary_text, text, *ORDINARY_TEXTS, f"{ordinary_text}\n{text}\n{ordinary_text}"]
    scanner = HistoryScanner(MASKER.may_contain_secret)

    assert not MASKER.may_contain_secret(ordinary_text.encode())
    assert MASKER.may_contain_secret(contents[-1].encode())
    for count in (2, len(contents)):
        messages = [{"role": "user", "content": content} for content in contents[:count]]
        history = json.dumps(messages).encode()
        assert scanner.find_credentials(history, "") == find_credentials(history) != []


def build_request(text):
    attributes = {"a": "first", "b": text, "gen_ai.server.time_to_first_token": "1"}
    return build_export_request(TraceBuilder().build_span("chat", 0, 1, attributes))


def test_request_is_rewritten_only_if_it_has_a_credential():
    for text in ORDINARY_TEXTS:
        assert MASKER.mask_request("traces", request := build_request(text)) is request
    for template in CREDENTIAL_TEMPLATES:
        for text in list_escaped_forms(template.replace("@@", SECRET, 1)):
            assert SECRET.encode() not in MASKER.mask_request("traces", build_request(text))


@pytest.mark.parametrize(
    "template", ["curl -d '%s' -u ann:%s", "mysql -e '%s' -p%s", "redis-cli '%s' -a %s"]
)
@pytest.mark.parametrize("message_count", [1, 20])
def test_password_option_after_messages_is_masked(template, message_count):
    body = json.dumps([{"role": "user"}] * message_count)
    text = f"{body} {template % (body, SECRET)} {body} password={SECRET[::-1]}"

    masked_request = MASKER.mask_request("traces", build_request(text))

    assert SECRET.encode() not in masked_request
    assert MASKER.mask_text(text).encode() in masked_request


@pytest.mark.parametrize("name", ["--hf_token", "--s3-secret", "--db.password", "--password\n"])
def test_value_of_secret_option_or_key_is_masked(name):
    command_span = TraceBuilder().build_span("chat", 0, 1, {})
    arguments = command_span.attributes.add(key="process.command_args").value.array_value.values
    for argument in ("run", name, SECRET):
        arguments.add(string_value=argument)

    for span in (command_span, TraceBuilder().build_span("chat", 0, 1, {name[2:]: SECRET})):
        assert SECRET.encode() in (request := build_export_request(span))
        assert SECRET.encode() not in MASKER.mask_request("traces", request)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("abnu19 \"'\\/&é密😀\n", max_size=12), st.booleans())
@example("\\😀", True)
def test_masked_json_stays_valid_and_copies_stay_equal(infix, is_ascii):
    password = f"Kq{infix}Zx7"
    inner = json.dumps({"password": password, "user": "ann"}, ensure_ascii=is_ascii)
    text = json.dumps({"body": inner, "note": f"use {password} now"}, ensure_ascii=not is_ascii)

    masked = json.loads(MASKER.mask_text(text))

    body = json.loads(masked["body"])
    assert body["user"] == "ann"
    assert body["password"] != password
    assert masked["note"] == f"use {body['password']} now"


def test_unpaired_surrogate_before_another_escape_is_masked():
    password = "Kq\ud83déZx7"

    masked = json.loads(MASKER.mask_text(json.dumps({"password": password})))["password"]

    assert masked != password
    assert len(masked) == len(password)
