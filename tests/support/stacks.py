"""What a template's roles allow, and what its functions really ask of AWS."""

import http.client
import json
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from quickthaw.infra.local.cloud import Cloud

from .servers import QuietHandler, serving

_S3_ACTIONS = {
    "GET": "GetObject",
    "HEAD": "GetObject",
    "PUT": "PutObject",
    "DELETE": "DeleteObject",
}


def _listed(value):
    return value if isinstance(value, list) else [value]


def grants(stack, function):
    """Pairs of an action and a resource, which is named as in the template."""
    role = stack.resources[stack.functions()[function]["Role"]["GetAtt"].removesuffix(".Arn")]
    managed = (stack.resources[each["Ref"]] for each in role["Properties"]["ManagedPolicyArns"])
    policies = [*role["Properties"]["Policies"], *(each["Properties"] for each in managed)]
    names = {f"{name}{suffix}": name for name in stack.resources for suffix in ("", ".Arn")}
    return {
        (action, stack.resolved(resource, names))
        for policy in policies
        for statement in policy["PolicyDocument"]["Statement"]
        for action in _listed(statement["Action"])
        for resource in _listed(statement["Resource"])
    }


def granting(granted, action, resource):
    return {each for each in granted if each[0] == action and fnmatchcase(resource, each[1])}


def _call_of(request, body):
    if target := request.headers["X-Amz-Target"]:
        service, action = target.lower().removeprefix("amazon").split(".")[0], target.split(".")[1]
        fields = json.loads(body)
        name = fields["QueueUrl"].split("/")[-1] if service == "sqs" else fields["SecretId"]
        return f"{service}:{action}", name.split(":")[-1].split("-")[0]
    _, bucket, *key = unquote(urlsplit(request.path).path).split("/", 2)
    if key:
        return f"s3:{_S3_ACTIONS[request.command]}", f"{bucket.title()}/{key[0]}"
    return "s3:ListBucket", bucket.title()


class GuardedCloud(Cloud):
    """Refuses each call that the function's role does not allow, as IAM would."""

    def __init__(self, zip_file, folder):
        super().__init__(zip_file, folder)
        self.used, self.refused, self.proxies = set(), set(), ExitStack()

    def endpoint_for(self, function, endpoint):
        cloud, granted = self, grants(self.stack, function)

        class Guard(QuietHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                if not (allowing := granting(granted, *(call := _call_of(self, body)))):
                    cloud.refused.add((function, *call))
                    return self.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
                cloud.used.update((function, *each) for each in allowing)
                headers = {k: v for k, v in self.headers.items() if k != "Expect"}
                with closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as connection:
                    connection.request(self.command, self.path, body, headers)
                    reply = connection.getresponse()
                    kept = {
                        k: v for k, v in reply.getheaders() if k.lower() in ("etag", "content-type")
                    }
                    self.reply(reply.status, reply.read(), kept)

            do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

        return self.proxies.enter_context(serving(Guard))
