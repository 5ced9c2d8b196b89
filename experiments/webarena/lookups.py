"""The `func:` values of WebArena's page checks. They are parsed, never run: they take in an address the agent chose."""

import ast
import re
from dataclasses import dataclass
from typing import Any

import requests
from playwright.sync_api import Page

from experiments.webarena.browser import LOAD, SiteDown
from experiments.webarena.sites import ACCOUNTS, Sites, direct


def parse_lookup(text: str) -> tuple[str, list[str]]:
    """The method of `Lookups` that the text names, and its arguments."""
    match ast.parse(text.removeprefix("func:").strip(), mode="eval").body:
        case ast.Call(ast.Name(name), arguments, []) if not name.startswith("_") and hasattr(Lookups, name):
            return name, [str(ast.literal_eval(node)) for node in arguments if ast.unparse(node) != "__page__"]
    raise ValueError(f"{text} is no lookup that we know")


@dataclass(frozen=True)
class Lookups:
    """The names, and their spelling, are those of the task files."""

    page: Page
    sites: Sites

    def __call__(self, text: str) -> str:
        name, arguments = parse_lookup(text)
        return getattr(self, name)(*(argument.replace("__last_url__", self.page.url) for argument in arguments))

    def reddit_get_post_url(self, url: str) -> str:
        post = re.match(r"\w+://[^/]+/f/[^/?#]*/[^/?#]*", url)
        return f"{post[0]}/" if post else url

    def gitlab_get_project_memeber_role(self, account: str) -> str:
        accounts = self.page.locator("td[data-label=Account] span.gl-avatar-labeled-sublabel").all_inner_texts()
        roles = self.page.locator("td.col-max-role span").all_inner_texts()
        return dict(zip(accounts, roles, strict=False)).get(f"@{account}", "")

    def shopping_get_latest_order_url(self) -> str:
        newest = {"[sortOrders][0][field]": "created_at", "[sortOrders][0][direction]": "DESC", "[pageSize]": "1"}
        order = self._magento("orders", {f"searchCriteria{key}": value for key, value in newest.items()})["items"][0]
        return f"{self.sites.urls['shopping']}/sales/order/view/order_id/{int(order['increment_id'])}/"

    def shopping_get_sku_latest_review_author(self, sku: str) -> str:
        reviews = self._magento(f"products/{sku}/reviews", {})
        return reviews[-1]["nickname"] if reviews else ""

    def shopping_get_sku_latest_review_rating(self, sku: str) -> str:
        reviews = self._magento(f"products/{sku}/reviews", {})
        return str(reviews[-1]["ratings"][0]["percent"]) if reviews and reviews[-1]["ratings"] else ""

    def _magento(self, path: str, query: dict[str, str]) -> Any:
        api, (_, user, password) = f"{self.sites.urls['shopping']}/rest", ACCOUNTS["shopping_admin"]
        account = {"username": user, "password": password}
        try:
            with direct() as session:
                session.hooks["response"].append(lambda response, **_: response.raise_for_status())
                token = session.post(f"{api}/default/V1/integration/admin/token", json=account, timeout=LOAD).json()
                session.headers["Authorization"] = f"Bearer {token}"
                return session.get(f"{api}/V1/{path}", params=query, timeout=LOAD).json()
        except requests.RequestException as error:
            raise SiteDown(f"The shop's API failed: {error}") from None
