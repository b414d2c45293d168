import re

import yaml

from scripts.provision import ROOT


def test_every_example_publishes_its_port_on_loopback():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    published = [port for service in services.values() for port in service["ports"]]
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        published += re.findall(r"(?:-p|--publish)[ =](\S*:8188)", page.read_text())
    assert len(published) > len(services)
    assert all(port.startswith("127.0.0.1:") for port in published), published


def test_each_kubernetes_worker_has_one_gpu_and_no_outside_address():
    objects = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
    (container,) = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert list(container["resources"]["limits"].values()) == [1]
    assert objects["Service"]["spec"]["clusterIP"] == "None"
