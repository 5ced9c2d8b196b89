"""The user's own WebArena deployment: its addresses, whether it answers, its accounts, and its reset."""

import json
import os
import re
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass

import requests
from playwright.sync_api import Browser, Error, Page

from esopt import EsoptError, let_outlive
from experiments.webarena.browser import LOAD, UNAVAILABLE, SiteDown, server_of, visit
from experiments.webarena.data import Record

SITES = ("shopping", "shopping_admin", "reddit", "gitlab", "wikipedia", "map")
# The login page, and the account that WebArena's images come with.
ACCOUNTS = {
    "shopping": ("/customer/account/login/", "emma.lopez@gmail.com", "Password.123"),
    "shopping_admin": ("", "admin", "admin1234"),
    "reddit": ("/login", "MarvelsGrantMan136", "test1234"),
    "gitlab": ("/users/sign_in", "byteblaze", "hello1234"),
}
NO_RESET = "none"
RESTART = 900.0  # seconds that the sites get to answer after a reset
_ADDRESS = re.compile(r"https?://[\w.-]+(:\d+)?(/\S*)?")
_PLACEHOLDER = re.compile(f"__({'|'.join(SITES).upper()})__")


@dataclass(frozen=True)
class Sites:
    urls: dict[str, str]
    servers: tuple[str, ...]  # theirs, and those that their pages draw on
    reset_command: str = NO_RESET

    @classmethod
    def configured(cls, tasks: Iterable[Record]) -> "Sites":
        """Those that the tasks need, from BrowserGym's environment variables. There is no default."""
        needed = {name.lower() for task in tasks for name in (*task["sites"], *_PLACEHOLDER.findall(json.dumps(task)))}
        urls = {name: os.environ.get(f"WA_{name.upper()}", "").strip().rstrip("/") for name in sorted(needed)}
        if unset := [f"WA_{name.upper()}" for name, url in urls.items() if not _ADDRESS.fullmatch(url)]:
            raise EsoptError(
                f"Export the address of your own WebArena site, as http://HOST:PORT, in {', '.join(unset)}."
            )
        others = os.environ.get("WA_OTHER_SERVERS", "").replace(",", " ").split()
        if not all(map(_ADDRESS.fullmatch, others)):
            raise EsoptError("WA_OTHER_SERVERS must list addresses such as http://HOST:PORT, with commas between them.")
        if not (reset_command := os.environ.get("WA_RESET_COMMAND", "").strip()):
            raise EsoptError(
                "Episodes change the sites, so later scores would not compare with earlier ones. Export a command "
                f"that restores the sites' data in WA_RESET_COMMAND, or WA_RESET_COMMAND={NO_RESET} if they need none."
            )
        return cls(urls, tuple(sorted(set(map(server_of, [*urls.values(), *others])))), reset_command)

    def placed(self, task: Record) -> Record:
        """With the addresses in place of `__GITLAB__` and the like."""
        return json.loads(_PLACEHOLDER.sub(lambda m: json.dumps(self.urls[m[1].lower()])[1:-1], json.dumps(task)))

    def check(self, patience: float = 0.0) -> None:
        deadline = time.monotonic() + patience
        while silent := [line for name in self.urls if (line := self._complaint(name))]:
            if time.monotonic() >= deadline:
                raise EsoptError("\n  ".join(["These sites do not answer:", *silent]))
            time.sleep(1)

    def reset(self) -> None:
        """Run the user's command that restores the sites' data, and wait until they are back."""
        if self.reset_command != NO_RESET:
            # The sites that it starts are the user's, and go on after the experiment.
            done = subprocess.run(self.reset_command, shell=True, stdin=subprocess.DEVNULL, preexec_fn=let_outlive)
            if status := done.returncode:
                raise EsoptError(f"WA_RESET_COMMAND failed with exit status {status}.")
            self.check(RESTART)

    def log_in(self, page: Page, site: str) -> None:
        """For each episode anew: a shared session would expire, and would mix the episodes' state."""
        if site not in ACCOUNTS:
            return
        path, user, password = ACCOUNTS[site]
        visit(page, self.urls[site] + path)
        secret = page.locator("input[type=password]:visible").first
        try:
            form = secret.locator("xpath=ancestor::form")
            form.locator("input:visible:is([type=text], [type=email], :not([type]))").first.fill(user)
            secret.fill(password)
            secret.press("Enter")
            secret.wait_for(state="hidden")
            page.wait_for_load_state()
            secret.wait_for(state="hidden")  # a refused login brings the form back
        except Error:
            raise SiteDown(f"Could not log in to {site} as {user} at {page.url}.") from None

    def check_logins(self, browser: Browser) -> None:
        """Episodes share an account, many at a time. By default, Magento's admin ends a session when another begins."""
        for site in ACCOUNTS.keys() & self.urls.keys():
            with browser.new_context() as first, browser.new_context() as second:
                try:
                    for context in (first, second):
                        self.log_in(context.new_page(), site)
                    visit(page := first.pages[0], page.url)
                except SiteDown as error:
                    raise EsoptError(str(error)) from None
                if page.locator("input[type=password]:visible").count():
                    raise EsoptError(
                        f"A second login to {site} ends the first, so episodes would log each other out. For Magento, "
                        "run `bin/magento config:set admin/security/admin_account_sharing 1`, also after each reset."
                    )

    def _complaint(self, name: str) -> str | None:
        try:
            status = direct().get(self.urls[name], timeout=LOAD, allow_redirects=False).status_code
            reason = f"status {status}" if status in (404, 500, *UNAVAILABLE) else None
        except requests.RequestException as error:
            reason = type(error).__name__
        return reason and f"WA_{name.upper()}={self.urls[name]} ({reason})"


def direct() -> requests.Session:
    """With no proxy, like the browser."""
    session = requests.Session()
    session.trust_env = False
    return session
