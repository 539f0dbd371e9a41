"""The demo's last step: mirror the shop into DuckDB, query it there, and show a row's history."""

from rich.console import Console

from tests.support.daemon import Pipeline
from tests.support.mirroring import DuckFile, mirror_once

QUERY = """SELECT sku, count(*) AS orders, sum(price) AS revenue
    FROM public.orders JOIN public.products USING (sku) GROUP BY sku ORDER BY sku"""
HISTORY = """SELECT price, stock, strftime(_valid_from, '%H:%M:%S.%g'), strftime(_valid_to, '%H:%M:%S.%g')
    FROM public.products_history WHERE sku = 'KETTLE' ORDER BY _valid_from LIMIT 5"""


def show_mirror(pipeline: Pipeline, console: Console) -> bool:
    """Says whether the mirror answers as the source does."""
    copy = DuckFile(pipeline.folder / "shop.duckdb")
    console.print(
        f"  walferry mirror --to duckdb:{copy.path.name} --history products --until-caught-up", style="cyan"
    )
    done = mirror_once(pipeline, copy.url, "--history", "products")
    for line in (done.stdout if done.returncode == 0 else done.stderr).splitlines():
        console.print(f"    {line}")
    if done.returncode:
        return False
    console.print(f"  {QUERY}", style="cyan")
    answer = copy.rows(QUERY)
    for sku, orders, revenue in answer:
        console.print(f"    {sku:10}{orders:7,}{revenue:14,}")
    agrees = answer == pipeline.db.rows(QUERY)
    console.print(f"  PostgreSQL gives {'the same' if agrees else 'ANOTHER'} answer.")
    console.print(f"  {HISTORY}", style="cyan")
    for price, stock, begun, ended in copy.rows(HISTORY):
        console.print(f"    {price:10}{stock:7,}   from {begun} until {ended or 'now'}")
    return agrees
