"""A small shop on loopback that stands in for WebArena's sites, with a judge and an analyst behind /v1."""

import json
import re
import threading
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

LOGIN = """<form action="/search"><input type="text" name="q"></form>
<form method="post" action="/login"><input type="email" name="user"><input type="password" name="password">
<button>Sign in</button></form>"""
PAGES = {
    "/": """<h1>Shop</h1><form action="/search"><input name="q" value="old" placeholder="Search"></form>
        <a href="/review" target="_blank">Write a review</a> <a href="/busy">Offers</a> <a href="/hang">Loop</a>
        <a href="{elsewhere}">Partner</a>""",
    "/review": """<form method="post" action="/review" onsubmit="return confirm('Sure?')"><input name="text">
        <select name="stars"><option>One star</option><option>Five stars</option></select></form>""",
    "/map": """<img src="{elsewhere}/tile.png">""",
    "/hang": """<button onclick="navigator.sendBeacon('/spinning'); for (;;);">Spin</button>""",
    "/widgets": """<style>#tip {{display: none}} a:hover + #tip {{display: block}}</style>
        <p style="display: none">gone</p><p style="visibility: hidden">unseen</p><script>"code"</script>
        <p>1 &lt; 2 <b>bold</b></p><details><summary>More</summary>folded</details>
        <a href="#" title='a "b"'>Menu</a><div id="tip">Tip</div><div id="load">Load</div>
        <button disabled>Off</button><iframe srcdoc="<input type=checkbox>" height="50"></iframe><div id="host"></div>
        <div style="position: relative"><button>Under</button><div style="position: absolute; inset: 0"></div></div>
        <p style="position: absolute; top: 1000px">Far below</p>
        <script>
          host.attachShadow({{mode: "open"}}).innerHTML = "<button>Shadow</button>";
          const show = async () => (load.textContent = await (await fetch("/late")).text());
          load.addEventListener("click", () => setTimeout(show, 150));
        </script>""",
}


class Site(ThreadingHTTPServer):
    def __init__(self, elsewhere=""):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.elsewhere = f"http://127.0.0.1:{self.server_port}", elsewhere
        self.reviews, self.requests, self.rulings = [], [], []
        self.logins, self.shares_account = 0, True  # if not, only the latest login is valid
        self.verdict = None  # the judge's reply or status. None: it looks for the reference in the answer
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Tests kill the browser in mid-request."""

    def chat(self, messages):
        system, material = messages[0]["content"], messages[-1]["content"]
        if "<reference>" in material:
            self.rulings.append(messages)
            _, reference, answer = re.findall(r"(?s)<\w+>(.*?)</", material)
            return self.verdict or ("Correct." if reference.lower() in answer.lower() else "Incorrect.")
        if '"edits"' not in system:
            return "## Lesson: Look\nRead the page."
        rule = f"- Rule {material.partition('</skill>')[0].count('- Rule') + 1}."
        return json.dumps({"edits": [{"op": "append_to_section", "target_section": "Rules", "content": rule}]})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, (_, _, path, query, _) = self.server, urlsplit(self.path)
        site.requests.append(path)
        if path.startswith("/rest/") and self.headers["Authorization"] != "Bearer token":
            self.send("", 401)
        elif path == "/rest/V1/orders":
            self.send(json.dumps({"items": [{"increment_id": "000000007"}]}))
        elif path.startswith("/rest/"):
            self.send(json.dumps([{"nickname": text, "ratings": [{"percent": 100}]} for text, _ in site.reviews]))
        elif "login" in path or not (site.shares_account or f"emma{site.logins}" in self.headers.get("Cookie", "")):
            self.send(LOGIN)
        elif path == "/busy":
            self.send("Try later", 503)
        elif path == "/late":
            threading.Event().wait(0.15)
            self.send("Loaded")
        elif path in PAGES:
            self.send(PAGES[path].format(elsewhere=site.elsewhere))
        elif "user=emma" in self.headers.get("Cookie", ""):
            reviews = "".join(f"<li>{escape(text)}: {stars}</li>" for text, stars in site.reviews)
            self.send(f"<h1>{escape(path)} {escape(query)}</h1><ul>{reviews}</ul>")
        else:
            self.send("Log in first", 403)

    def do_POST(self):
        site, body = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        form = {key: values[0] for key, values in parse_qs(body).items()}
        site.requests.append(self.path)
        if self.path == "/spinning":
            self.send("")
        elif self.path == "/login":
            right = form == {"user": "emma.lopez@gmail.com", "password": "Password.123"}
            site.logins += 1
            cookie = f"user=emma{site.logins}"
            self.send("", 303, {"Location": "/", "Set-Cookie": cookie} if right else {"Location": "/login"})
        elif self.path == "/review":
            site.reviews.append((form["text"], form["stars"]))
            self.send("", 303, {"Location": "/f/shop/12/comment/3"})
        elif self.path.endswith("/admin/token"):
            self.send('"token"')
        elif isinstance(text := site.chat(json.loads(body)["messages"]), int):
            self.send("{}", text, {"retry-after-ms": "1"})
        else:
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            self.send(json.dumps({"choices": [choice]}), headers={"Content-Type": "application/json"})

    def send(self, text, status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Type": "text/html; charset=utf-8"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def task(intent, start="", login=False, **check):
    """In WebArena's format."""
    kinds = {"reference_answers": "string_match", "reference_url": "url_match", "program_html": "program_html"}
    check["eval_types"] = [kind for key, kind in kinds.items() if key in check]
    start_url = f"__SHOPPING__{start}"
    return {"sites": ["shopping"], "intent": intent, "start_url": start_url, "require_login": login, "eval": check}
