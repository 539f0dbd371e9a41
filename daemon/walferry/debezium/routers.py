"""Translates RegexRouter and ByLogicalTableRouter: to TOPIC_ROUTES where that is enough, else to steps."""

from walferry.debezium import patterns
from walferry.debezium.chain import Chain, Predicate, RouteRule
from walferry.debezium.options import EnvFile, Options
from walferry.debezium.unhandled_options import account_for_unknown
from walferry.settings.steps import Step


def route(transform: Options, chain: Chain, predicate: Predicate, *, logical: bool) -> None:
    names = ("topic.regex", "topic.replacement") if logical else ("regex", "replacement")
    regex, topic = substitution(transform, *names)
    rule = RouteRule(regex, topic)
    if logical and transform.flag("key.enforce.uniqueness", default=True):
        key_field = transform.take("key.field.name") or "__dbz__physicalTableIdentifier"
        key_value = ""
        if "key.field.regex" in transform.names():
            key_regex, value = substitution(transform, "key.field.regex", "key.field.replacement")
            key_value = key_regex and f"{patterns.exact_case(key_regex)}={value}"
        rule = RouteRule(regex, topic, key_field, key_value)
    transform.under("key.field.").ignore_rest("keys get no added field")
    transform.ignore("logical.destination.cache.size", "it only tunes Debezium")
    account_for_unknown(transform, [*names, "key.enforce.uniqueness", "predicate", "negate"])
    if not regex:
        return

    start = patterns.literal_start(regex)
    earlier = [each.topic.partition("$")[0] for each in chain.routes]
    follows_another = any(start.startswith(each) or each.startswith(start) for each in earlier)
    has_other_key = chain.routes and rule.key_field != chain.routes[0].key_field
    is_first = not (follows_another or has_other_key or chain.outbox_tables or predicate.conditions)
    if is_first and all(_is_unaffected(each, rule) for each in chain.steps):
        chain.routes.append(rule)
    elif rule.key_field:
        transform.refuse(
            names[0],
            "walferry adds one key field, to every table that the first routers rename, before all else.",
            "put this router first, without a predicate, or set its key.enforce.uniqueness=false",
        )
    else:
        chain.steps.append(Step("route", ((patterns.exact_case(regex), topic),), "row", predicate.conditions))


def _is_unaffected(earlier: Step, rule: RouteRule) -> bool:
    """Whether an earlier step would still do the same if the router ran before it."""
    uses_topic = earlier.conditions or earlier.verb in ("route", "topic from") or "{topic}" in str(earlier)
    shapes_names = earlier.side == "key" or earlier.verb in ("key from", "schema")
    return not uses_topic and not (rule.key_field and shapes_names)


def substitution(transform: Options, regex_name: str, replacement_name: str) -> tuple[str, str]:
    java, replacement = transform.take(regex_name), transform.take(replacement_name)
    if not (java and replacement):
        transform.refuse(regex_name, f"It and {replacement_name} are both needed.", "add the missing one")
        return "", ""
    regex = patterns.expression(transform, regex_name, java)
    if "=" in regex:
        transform.refuse(
            regex_name, "A route's pattern cannot hold an equals sign.", "write (?=x) as (?!(?!x))"
        )
        return "", ""
    try:
        return regex, regex and patterns.template(regex, replacement)
    except ValueError as error:
        transform.refuse(replacement_name, str(error), "correct it")
        return "", ""


def put_routes(env_file: EnvFile, routes: list[RouteRule]) -> None:
    env_file.put_list(
        "TOPIC_ROUTES", [f"{patterns.exact_case(route.regex)}={route.topic}" for route in routes]
    )
    if routes and routes[0].key_field:
        env_file.put("ROUTE_KEY_FIELD", routes[0].key_field)
        env_file.put_list("ROUTE_KEY_VALUES", [route.key_value for route in routes if route.key_value])
