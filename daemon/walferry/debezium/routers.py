"""Translates RegexRouter and ByLogicalTableRouter: to TOPIC_ROUTES where that is enough, else to steps."""

from walferry.debezium import patterns
from walferry.debezium import unknown_options as strays
from walferry.debezium.chain import Chain, RouteRule
from walferry.debezium.predicates import Predicate
from walferry.debezium.sheet import Options, Sheet
from walferry.settings.steps import Step


def route(step: Options, found: Chain, predicate: Predicate, *, logical: bool) -> None:
    names = ("topic.regex", "topic.replacement") if logical else ("regex", "replacement")
    regex, topic = substitution(step, *names)
    rule = RouteRule(regex, topic)
    if logical and step.flag("key.enforce.uniqueness", default=True):
        key_field = step.take("key.field.name") or "__dbz__physicalTableIdentifier"
        key_value = ""
        if "key.field.regex" in step.names():
            key_regex, value = substitution(step, "key.field.regex", "key.field.replacement")
            key_value = key_regex and f"{patterns.exact_case(key_regex)}={value}"
        rule = RouteRule(regex, topic, key_field, key_value)
    step.under("key.field.").ignore_rest("keys get no added field")
    step.ignore("logical.destination.cache.size", "it only tunes Debezium")
    strays.account_for(step, step.names(), [*names, "key.enforce.uniqueness", "predicate", "negate"])
    if not regex:
        return

    start = patterns.literal_start(regex)
    earlier = [each.topic.partition("$")[0] for each in found.routes]
    follows_another = any(start.startswith(each) or each.startswith(start) for each in earlier)
    has_other_key = found.routes and rule.key_field != found.routes[0].key_field
    is_first = not (follows_another or has_other_key or found.outbox_tables or predicate.conditions)
    if is_first and all(_is_unaffected(each, rule) for each in found.steps):
        found.routes.append(rule)
    elif rule.key_field:
        step.refuse(
            names[0],
            "walferry adds one key field, to every table that the first routers rename, before all else.",
            "put this router first, without a predicate, or set its key.enforce.uniqueness=false",
        )
    else:
        found.steps.append(Step("route", ((patterns.exact_case(regex), topic),), "row", predicate.conditions))


def _is_unaffected(earlier: Step, rule: RouteRule) -> bool:
    """Whether an earlier step would still do the same if the router ran before it."""
    uses_topic = earlier.conditions or earlier.verb in ("route", "topic from") or "{topic}" in str(earlier)
    shapes_names = earlier.side == "key" or earlier.verb in ("key from", "schema")
    return not uses_topic and not (rule.key_field and shapes_names)


def substitution(step: Options, regex_name: str, replacement_name: str) -> tuple[str, str]:
    java, replacement = step.take(regex_name), step.take(replacement_name)
    if not (java and replacement):
        step.refuse(regex_name, f"It and {replacement_name} are both needed.", "add the missing one")
        return "", ""
    regex = patterns.expression(step, regex_name, java)
    if "=" in regex:
        step.refuse(regex_name, "A route's pattern cannot hold an equals sign.", "write (?=x) as (?!(?!x))")
        return "", ""
    try:
        return regex, regex and patterns.template(regex, replacement)
    except ValueError as error:
        step.refuse(replacement_name, str(error), "correct it")
        return "", ""


def put_routes(sheet: Sheet, routes: list[RouteRule]) -> None:
    sheet.put_list("TOPIC_ROUTES", [f"{patterns.exact_case(route.regex)}={route.topic}" for route in routes])
    if routes and routes[0].key_field:
        sheet.put("ROUTE_KEY_FIELD", routes[0].key_field)
        sheet.put_list("ROUTE_KEY_VALUES", [route.key_value for route in routes if route.key_value])
