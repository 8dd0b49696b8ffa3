"""Invites in bulk, from the command line and from files as spreadsheets save them."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyturn.client import operator
from keyturn.client.guest_list import read_guests
from keyturn.errors import InputError
from keyturn.protocol.invite import Invite
from keyturn.protocol.signing import public_key

GUESTS = [("acme", "gold"), ("Bolt-2", "basic"), ("007", "gold")]


@pytest.fixture
def file(tmp_path, keyturn):
    keyturn("operator", "init")
    return tmp_path / "guests.csv"


def opened(code):
    invite = Invite.verify(code, public_key(operator.read_key()))
    return invite.name, invite.plan


def test_one_name_gives_its_code_and_several_a_table(keyturn, file):
    assert opened(keyturn("operator", "invite", "acme").removesuffix("\n")) == ("acme", "default")
    assert opened(json.loads(keyturn("operator", "invite", "a", "--json"))["invite"])[0] == "a"

    file.write_text("acme,gold\n")
    asked = "operator", "invite", "--file", file, "--plan", "basic"
    for names, expected in [([], GUESTS[:1]), (["Bolt-2"], GUESTS[1::-1])]:
        table = [*csv.DictReader(keyturn(*asked, *names).splitlines())]
        for rows in (table, json.loads(keyturn(*asked, *names, "--json"))["invites"]):
            assert [(row["name"], row["plan"]) for row in rows] == expected
            assert [opened(row["invite"]) for row in rows] == expected
    assert "give a NAME" in keyturn("operator", "invite", status=2)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("acme,gold\nBolt-2\n007,gold", "ascii"),
        ("Name,Plan\r\nacme,gold\r\n\r\nBolt-2,\r\n,\r\n007,gold\r\n", "utf-8-sig"),
        ('sep=;\n"plan";"Tenant";"note"\ngold;acme;"a, b"\n;Bolt-2;café\ngold;007', "cp1252"),
        ("NAME\tPLAN\racme\tgold\rBolt-2\t\r007\tgold", "utf-16"),
        ('\n acme , "gold",,\nBolt-2\u00a0\n007 ,gold \n', "utf-8"),
    ],
)
def test_files_as_people_save_them(file, text, encoding):
    file.write_bytes(text.encode(encoding))
    assert read_guests(file, "basic") == GUESTS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no names"),
        ("name,plan\n", "holds no names"),
        ("acme\n\nAcme Ltd", "line 3: a tenant's or plan's name is"),
        ("acme\n=cmd()", "'=cmd()' is not"),
        ("acme,gold\n,gold", "line 2"),
        ("acme,gold\nbolt;gold", "line 2"),
        ("acme,bolt,crane", "more cells"),
        ("name\nacme,gold", "more cells"),
        ("name,plna\nacme,gold", "none is `plan`"),
        ("company,plan\nacme,gold", "but not `name`"),
        ("Guests\n\nname,plan\nacme,gold", "line 3: headings belong"),
        ("acme\nACME", "ACME is named twice"),
        ("PK\3\4...", "save it as CSV"),
    ],
)
def test_a_doubtful_file_invites_nobody(keyturn, file, text, cause):
    file.write_text(text)
    output = keyturn("operator", "invite", "--file", file, status=2)
    assert cause in output and "eyJ" not in output


@given(st.lists(st.sampled_from([*',;\t"\r\n \0é=', "name", "plan", "a", "b", "sep="])))
def test_any_file_gives_valid_names_or_a_message(tmp_path_factory, pieces):
    (file := tmp_path_factory.getbasetemp() / "any.csv").write_text("".join(pieces))
    try:
        guests = read_guests(file, "default")
    except InputError as error:
        assert str(file) in str(error)
    else:
        assert all(Invite(id="", name=name, plan=plan, exp=0) for name, plan in guests)
