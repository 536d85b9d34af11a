#!/usr/bin/env python3
"""Writes examples/tests/api/release.rs: code that uses the whole API of the release named in .ci/release.

It has a line for each item in that release's rustdoc of `sandfan`, but for those in breaks.txt beside it. Then come the
release's examples and the Rust in its manual. While all that compiles, users' programs do.
"""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Checks = Iterator[tuple[str, str]]
ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "examples/tests/api"
DESCRIBE = """git archive "$0" | tar -xC "$1"; cd "$1"; export RUSTC_BOOTSTRAP=1
RUSTDOCFLAGS='-Zunstable-options --output-format=json' cargo doc --locked --all-features --no-deps --lib --workspace \
  --exclude sandfan-cli --exclude sandfan-bench --exclude sandfan-examples --target-dir build
mv build/doc json; rm -r build"""
# Rustdoc names an item by where it is defined. These are the public homes of other crates' items.
HOMES = {"core": "std::{}", "alloc": "std::{}", "std": "std::{}", "tokio": "tokio::{}", "futures_core": "futures::{}"}
HOMES |= {"serde_core": "serde::{}", "bytes": "sandfan"}
UNPROMISED_TRAITS = ("Freeze", "StructuralPartialEq", "UnsafeUnpin", "UnwindSafe", "RefUnwindSafe")
# The public path of each of our items, by where it is defined.
PUBLIC: dict[tuple[str, ...], str] = {}


class Crate:
    """The rustdoc JSON of one crate."""

    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_bytes())
        self.items: dict[int, Json] = {int(id): item for id, item in self.json["index"].items()}
        self.paths = {int(id): tuple(entry["path"]) for id, entry in self.json["paths"].items()}

    def name(self, id: int) -> str:
        path = self.paths[id]
        return PUBLIC.get(path) or f"{HOMES.get(path[0], path[0]).format(path[1])}::{path[-1]}"

    def join(self, nodes: list[Any], separator: str = ", ") -> str:
        return separator.join(map(self.rust, nodes))

    def rust(self, node: Any) -> str:
        """Writes a type, a bound or a generic parameter as Rust."""
        match node:
            case None | str():
                return node or ""
            case {"id": id, "args": args}:
                return self.name(id) + self.rust(args)
            case {"angle_bracketed": {"args": args, "constraints": constraints}}:
                return f"<{self.join(args + constraints)}>" if args or constraints else ""
            case {"parenthesized": {"inputs": inputs, "output": output}}:
                return f"({self.join(inputs)}) -> {self.rust(output) or '()'}"
            case {"name": name, "binding": {"equality": value}}:
                return f"{name} = {self.rust(value)}"
            case {"name": name, "kind": {"const": {"type": type}}}:
                return f"const {name}: {self.rust(type)}"
            case {"name": name, "kind": {"type": {"bounds": bounds}} | {"lifetime": {"outlives": bounds}}}:
                return f"{name}: {self.join(bounds, ' + ')}".removesuffix(": ")
            case {"type": bounded, "bounds": bounds} | {"lifetime": bounded, "outlives": bounds}:
                return f"{self.rust(bounded)}: {self.join(bounds, ' + ')}"
            case {"trait": trait, "generic_params": _}:
                return ("?" if node.get("modifier") == "maybe" else "") + self.rust(trait)
            case {"borrowed_ref": {"lifetime": lifetime, "is_mutable": is_mutable, "type": target}}:
                return f"&{lifetime + ' ' if lifetime else ''}{'mut ' if is_mutable else ''}{self.rust(target)}"
            case {"dyn_trait": {"traits": traits, "lifetime": lifetime}}:
                return f"(dyn {self.join(traits + [lifetime], ' + ').removesuffix(' + ')})"
            case {"impl_trait": bounds}:
                return f"(impl {self.join([bound for bound in bounds if 'use' not in bound], ' + ')})"
            case {"qualified_path": {"self_type": owner, "name": name}}:
                return f"<{self.rust(owner)}>::{name}"
            case {"tuple": members}:
                return f"({self.join(members)})"
            case {"slice": member}:
                return f"[{self.rust(member)}]"
            case {"array": {"type": member, "len": length}}:
                return f"[{self.rust(member)}; {length}]"
        [wrapped] = node.values()
        return self.rust(wrapped)

    def function(self, generics: list[Json], arguments: str, rest: str, start: str = "fn check") -> str:
        """Writes a function that has all these generics. `rest` is its return type, if any, and its body."""
        params = [param for each in generics for param in each["params"] if not param["name"].startswith("impl ")]
        params.sort(key=lambda param: "lifetime" not in param["kind"])
        clauses = self.join([clause for each in generics for clause in each["where_predicates"]])
        returns, body = rest.split("{", 1)
        header = f"{start}<{self.join(params)}>({arguments}) {returns}where {clauses} "
        return header.replace("<>", "").removesuffix("where  ") + "{" + body

    def call(self, callee: str, function: Json, generics: list[Json]) -> str:
        inputs, returned = function["sig"]["inputs"], self.rust(function["sig"]["output"]) or "()"
        names = [f"a{index}" for index in range(len(inputs))]
        arguments = ", ".join(f"{name}: {self.rust(type)}" for name, (_, type) in zip(names, inputs, strict=True))
        start, end = ("async fn check", ".await") if function["header"]["is_async"] else ("fn check", "")
        body = f"{{ let _: {'_' if '(impl ' in returned else returned} = {callee}({', '.join(names)}){end}; }}"
        return self.function([*generics, function["generics"]], arguments, body, start)

    def stub(self, name: str, function: Json) -> str:
        """Implements a trait's method, if it has no default."""
        arguments = ", ".join(f"{argument}: {self.rust(type)}" for argument, type in function["sig"]["inputs"])
        rest = f"-> {self.rust(function['sig']['output']) or '()'} {{ todo!() }}"
        return "" if function["has_body"] else self.function([function["generics"]], arguments, rest, f"fn {name}")

    def fields(self, owner: str, path: str, item: Json, shape: Json) -> Checks:
        """Checks the fields of a struct or a variant, and that it has no more if users could match them all."""
        kind = shape["kind"] if isinstance(shape["kind"], dict) else {"tuple": []}
        [members] = kind.values()
        ids = members if "tuple" in kind else members["fields"]
        fields = [self.items[id] for id in ids if id is not None]
        for field in fields:
            name, type = field["name"], re.sub(r"'[a-z]\b", "'_", self.rust(field["inner"]["struct_field"]))
            body = f"if let {path} {{ {name}: field, .. }} = value {{ let _: {type} = field; }}"
            yield f"{path}.{name}", f"fn check(value: {owner}) {{ {body} }}"
        is_whole = None not in ids if "tuple" in kind else not members["has_stripped_fields"]
        if fields and is_whole and "non_exhaustive" not in item["attrs"]:
            pattern = ", ".join(f"{field['name']}: _" for field in fields)
            yield f"{path} {{..}}", f"fn check(value: {owner}) {{ if let {path} {{ {pattern} }} = value {{}} }}"

    def members(self, owner: str, ids: list[int], generics: list[Json], this: str) -> Checks:
        for member in (self.items[id] for id in ids):
            name = member["name"]
            match member["inner"]:
                case {"function": function}:
                    yield (
                        f"{owner}::{name}",
                        re.sub(r"\bSelf\b", this, self.call(f"<Self>::{name}", function, generics)),
                    )
                case {"assoc_const": {"type": type}}:
                    yield f"{owner}::{name}", f"const _: {self.rust(type).replace('Self', this)} = <{this}>::{name};"

    def item(self, path: str, item: Json) -> Checks:
        yield path, f"use {path};"
        match item["inner"]:
            case {"function": function}:
                yield path, self.call(path, function, [])
            case {"struct": shape}:
                yield from self.fields(path, path, item, shape)
            case {"enum": {"variants": ids}}:
                variants = {f"{path}::{self.items[id]['name']}": self.items[id] for id in ids}
                for name, variant in variants.items():
                    yield name, f"use {name};"
                    yield from self.fields(path, name, variant, variant["inner"]["variant"])
                if "non_exhaustive" not in item["attrs"]:
                    pattern = " | ".join(f"{name} {{ .. }}" for name in variants)
                    yield f"{path} {{..}}", f"fn check(value: {path}) {{ let ({pattern}) = value; }}"
            case {"trait": {"items": ids, "generics": generics}}:
                bound = path + "".join(f"<{param['name']}>" for param in generics["params"])
                this = {"params": [{"name": "This", "kind": {"type": {"bounds": [bound]}}}], "where_predicates": []}
                yield from self.members(path, ids, [generics, this], "This")
                members = [self.items[id] for id in ids]
                if not generics["params"] and all("function" in member["inner"] for member in members):
                    stubs = " ".join(self.stub(member["name"], member["inner"]["function"]) for member in members)
                    yield f"impl {path}", f"#[derive(Debug)] struct Mine; impl {path} for Mine {{ {stubs} }}"

    def impls(self) -> Checks:
        for impl in (item["inner"]["impl"] for item in self.items.values() if "impl" in item["inner"]):
            if (
                impl["blanket_impl"]
                or impl["is_negative"]
                or (impl["trait"] or {}).get("path", "") in UNPROMISED_TRAITS
            ):
                continue
            owner, trait = self.rust(impl["for"]), self.rust(impl["trait"])
            if "sandfan_" in owner + trait or "sandfan::" not in owner + trait:
                continue
            if trait:
                params = [param["name"] for param in impl["generics"]["params"] if "lifetime" not in param["kind"]]
                needs = self.function([impl["generics"]], "", "{}", "fn needs").removesuffix("{}")
                needs += f"{',' if ' where ' in needs else 'where'} {owner}: {trait} {{}}"
                body = f"{{ {needs} needs::<{', '.join(params)}>() }}"
                yield f"impl {trait} for {owner}", self.function([impl["generics"]], "", body)
            else:
                yield from self.members(owner, impl["items"], [impl["generics"]], owner)


def exports(crates: dict[str, Crate], crate: Crate, module: Json, prefix: str) -> Iterator[tuple[str, Crate, Json]]:
    """Yields each item under a module with its public path, following re-exports into other crates."""
    for item in (crate.items[id] for id in module["inner"]["module"]["items"]):
        home, use = crate, item["inner"].get("use", {})
        path = prefix if use.get("is_glob") else f"{prefix}::{use.get('name') or item['name']}"
        if use and crate.paths[use["id"]][0] in crates:
            definition = crate.paths[use["id"]]
            home = crates[definition[0]]
            item = next(each for id, each in home.items.items() if home.paths.get(id) == definition)
        if "module" in item["inner"]:
            yield from exports(crates, home, item, path)
        else:
            PUBLIC.setdefault(home.paths.get(item["id"], ()), path)
            yield path, home, item


def programs(source: Path) -> Iterator[str]:
    yield from (file.read_text() for file in sorted(source.glob("examples/src/bin/*.rs")))
    for page in [source / "README.md", *sorted(source.glob("docs/*.md"))]:
        yield from re.findall(r"^```rust.*?\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def listed(file: Path) -> list[str]:
    return [line for line in file.read_text().splitlines() if line and not line.startswith("#")]


def main() -> None:
    [release] = listed(ROOT / ".ci/release")
    source = ROOT / "target/api" / release
    if not (source / "json").exists():
        source.mkdir(parents=True, exist_ok=True)
        subprocess.run(["sh", "-ec", DESCRIBE, release, source], cwd=ROOT, check=True)
    crates = {file.stem: Crate(file) for file in sorted(source.glob("json/*.json"))}
    facade = crates["sandfan"]
    public = list(exports(crates, facade, facade.items[facade.json["root"]], "sandfan"))
    checks = {check for path, crate, item in public for check in crate.item(path, item)}
    checks |= {check for crate in crates.values() for check in crate.impls()}

    breaks = listed(OUTPUT / "breaks.txt")
    lines = [f"// scripts/record_api.py wrote this from the release {release}. See breaks.txt before you change it."]
    lines += [f"/* {name} */ const _: () = {{ {code} }};" for name, code in sorted(checks) if name not in breaks]
    lines += [f"mod program_{number} {{\n{program}}}" for number, program in enumerate(programs(source))]
    (OUTPUT / "release.rs").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
