"""One Chromium for each worker process, and in it a tab with cookies and storage of its own for each episode."""

import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

from browsergym.core.task import AbstractBrowserTask
from playwright.sync_api import Browser, Error, Page, Playwright, Request, Response, sync_playwright

from esopt import EsoptError, let_outlive
from experiments.webarena.actions import Action

log = logging.getLogger("esopt.webarena")

QUIET_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)
UNUSED_FEATURES = (
    # The address bar's two web pages in each window, which nobody sees, cost more than all the rest of a reset.
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,"
    # Only the last such list counts, so these are Playwright's again.
    "AcceptCHFrame,AutoExpandDetailsElement,AvoidUnnecessaryBeforeUnloadCheckSync,"
    "CertificateTransparencyComponentUpdater,DestroyProfileOnBrowserClose,DialMediaRouteProvider,GlobalMediaControls,"
    "HttpsUpgrades,ImprovedCookieControls,LazyFrameLoading,MediaRouter,PaintHolding,Translate"
)
SETTLE = 3.0  # seconds that a page gets to come to rest
LOAD = 60.0  # seconds for a page to arrive
WINDOW = 10.0  # seconds for a new window to send its request
UNAVAILABLE = (502, 503, 504)  # a plain 500 may well be the agent's doing


class BrowserLost(ConnectionError):
    """esopt never takes a ConnectionError for a reward."""


class SiteDown(ConnectionError):
    pass


@dataclass(frozen=True)
class Chromium:
    program: str
    servers: tuple[str, ...] = ()  # as host:port: all that it can reach

    @classmethod
    def find(cls, servers: tuple[str, ...] = ()) -> "Chromium":
        name = os.environ.get("ESOPT_CHROMIUM", "chromium")
        if not (program := shutil.which(name)):
            raise EsoptError(f"There is no program {name}. Install Chromium, or set ESOPT_CHROMIUM to its path.")
        return cls(program, servers)

    @property
    def flags(self) -> list[str]:
        """Those that keep it from calling anywhere else."""
        rules = ", ".join([*(f"MAP {server} {server}" for server in self.servers), "MAP * ~NOTFOUND"])
        return [*QUIET_FLAGS, "--no-proxy-server", f"--host-resolver-rules={rules}"]

    @contextmanager
    def briefly(self) -> Iterator[Browser]:
        """For a check in a process that plays no episodes."""
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=self.program, args=self.flags)

    def running(self) -> Browser:
        """Started when first needed, and again after a crash. It exits when its pipe to this process closes."""
        if self not in _browsers or not _browsers[self].is_connected():
            flags = [*self.flags, "--disable-gpu", f"--disable-features={UNUSED_FEATURES}"]
            _browsers[self] = _playwright().chromium.launch(executable_path=self.program, args=flags)
        return _browsers[self]


_browsers: dict[Chromium, Browser] = {}
_sweepers: list[subprocess.Popen[bytes]] = []


@cache
def _playwright() -> Playwright:
    # A worker ends by being killed, so the profile is removed by a process that waits for that.
    os.environ["TMPDIR"] = scratch = tempfile.mkdtemp(prefix="esopt-chromium-")
    sweep = ["sh", "-c", 'exec >/dev/null 2>&1; cat; sleep 2; rm -rf "$0"', scratch]
    _sweepers.append(subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True))
    let_outlive(_sweepers[-1].pid)
    return sync_playwright().start()


def server_of(url: str) -> str:
    parts = urlsplit(url)
    return parts.netloc.lower() + ("" if ":" in parts.netloc else ":443" if parts.scheme == "https" else ":80")


@cache
def _report_blocked(server: str) -> None:
    log.warning(f"A page asked for {server}, which is blocked. If your sites need it, add it to WA_OTHER_SERVERS.")


def settle(page: Page, pause: float) -> None:
    page.evaluate("([least, most]) => window.esopt?.settle(least, most)", [1000 * pause, 1000 * SETTLE])


def visit(page: Page, url: str) -> None:
    """Open an address that the task gives. If that fails, the agent is not to blame."""
    try:
        response = page.goto(url)
    except Error as error:
        raise SiteDown(f"{url} did not load: {error.message.splitlines()[0]}") from None
    if response and response.status in UNAVAILABLE:
        raise SiteDown(f"{url} answered with status {response.status}.")


class Tab:
    """An episode's view of the browser. Use it inside `watched()`."""

    def __init__(self, chromium: Chromium, pause: float) -> None:
        self.chromium, self.pause = chromium, pause
        self.pages: list[Page] = []  # the last is in front
        self._loading: set[Request] = set()
        self._acted_on: set[Page] = set()
        self._window_due = 0.0
        self._outage = ""
        self._crashed = False

    @property
    def page(self) -> Page:
        return next((page for page in reversed(self.pages) if not page.is_closed()), self.pages[0])

    @contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except (Error, SiteDown) as error:
            if not self.pages or self._crashed or self.page.is_closed():
                raise BrowserLost(str(error).partition("\n")[0]) from None
            raise
        except BaseException as error:
            if isinstance(error, Exception):
                raise
            # The step's time limit has cut into Playwright's event loop, which cannot go on. esopt starts another
            # worker, and takes this one's episodes up again there.
            os._exit(1)

    def open(self, task: AbstractBrowserTask) -> str:
        """Set the task up as BrowserGym would, and return its goal."""
        context = self.chromium.running().new_context(
            viewport=task.viewport, locale=task.locale, timezone_id=task.timezone_id, accept_downloads=False
        )
        context.set_default_timeout(task.timeout)
        context.set_default_navigation_timeout(1000 * LOAD)
        context.add_init_script(path=Path(__file__).with_name("page.js"))
        context.on("page", self._opened)
        context.on("dialog", lambda dialog: dialog.accept())
        context.on("request", lambda request: self._loading.add(request) if request.is_navigation_request() else None)
        context.on("response", self._answered)
        context.on("requestfinished", lambda request: self._loading.discard(request))
        context.on("requestfailed", self._failed)
        goal, _ = task.setup(context.new_page())
        self._wait()
        return goal

    def close(self) -> None:
        if self.pages:
            self.pages[0].context.close()

    def observe(self, boxes: bool) -> str:
        script = "boxes => window.esopt?.observe(boxes) ?? ''"
        with self._while_pages_change():
            return self.page.evaluate(script, boxes)
        self._wait()  # it has just sent itself on
        return self.page.evaluate(script, boxes)

    def act(self, action: Action) -> None:
        """With the mouse and the keys, as a person would. An action on a number that is not shown does nothing."""
        page = self.page
        with self._while_pages_change():
            self._expect_windows_of(page)
            locate = partial(page.evaluate, "id => window.esopt?.locate(id)", action.element)
            if point := locate():
                page.mouse.move(*point)  # all that Hover does
                point = locate() or point  # a menu that the mouse has left closes, and the page shifts
            match action.name:
                case "Scroll Up" | "Scroll Down":
                    page.evaluate("direction => esopt.scroll(direction)", 1 if action.name == "Scroll Down" else -1)
                case "Press Enter":
                    page.keyboard.press("Enter")
                case "Select Dropdown Option" if point:
                    page.evaluate("([id, text]) => esopt.choose(id, text)", [action.element, action.argument])
                case "Click" if point:
                    page.mouse.click(*point)
                case "Type" | "Search" if point:
                    page.mouse.click(*point)
                    page.keyboard.press("Control+A")
                    page.keyboard.press("Backspace")
                    page.keyboard.type(action.argument)
                    if action.name == "Search":
                        page.keyboard.press("Enter")
        self._wait()

    def _wait(self) -> None:
        """Until the page in front has arrived and is at rest."""
        deadline = time.monotonic() + LOAD
        while time.monotonic() < deadline:
            page = self.page
            with self._while_pages_change():
                page.wait_for_load_state("domcontentloaded")
                settle(page, self.pause)
                if self._outage:
                    raise SiteDown(self._outage)
                if page.url.startswith("chrome-error:"):  # a link out of the sites, and the agent has no way back
                    page.go_back() if page.evaluate("history.length") > 1 else page.close()
                elif page is self.page and not self._loading and time.monotonic() > self._window_due:
                    return
        raise RuntimeError(f"{self.page.url} was still loading after {LOAD:g} seconds.")

    @contextmanager
    def _while_pages_change(self) -> Iterator[None]:
        """A call fails if its page moves on or closes meanwhile, which is no fault."""
        try:
            yield
        except Error:
            if self._crashed or self.page.is_closed():
                raise

    def _expect_windows_of(self, page: Page) -> None:
        """Playwright tells of a new window only once that has an answer. If it is a download, it never does."""
        if page not in self._acted_on:
            self._acted_on.add(page)
            session = page.context.new_cdp_session(page)
            session.on("Page.windowOpen", lambda _: setattr(self, "_window_due", time.monotonic() + WINDOW))
            session.send("Page.enable")

    def _opened(self, page: Page) -> None:
        self.pages.append(page)
        self._window_due = 0.0
        page.on("crash", lambda _: setattr(self, "_crashed", True))

    def _answered(self, response: Response) -> None:
        if response.request in self._loading and response.status in UNAVAILABLE:
            self._outage = f"{response.url} answered with status {response.status}."

    def _failed(self, request: Request) -> None:
        ours = server_of(request.url) in self.chromium.servers
        if (
            self.chromium.servers
            and not ours
            and request.url.startswith("http")
            and not request.is_navigation_request()
        ):
            _report_blocked(server_of(request.url))
        if request in self._loading and ours and request.failure != "net::ERR_ABORTED":
            self._outage = f"{request.url} did not load: {request.failure}"
        self._loading.discard(request)
