"""The command, over a real S3 server and a real Ray cluster."""

import json
import os
import subprocess
import sys
import threading

import psutil
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from fastdeploy_vl import FastDeployVLError, parse, parse_corpus
from tests.cluster.services import ACCESS_KEY, SECRET_KEY, wait_until
from tests.corpus.corpora import POISON, documents_in, index_of, poisoned, sender_of, write_mixed, write_scan
from tests.documents.replaying import by_width
from tests.support import checkpoint_of

API_KEY = "api-key-that-must-not-leak"


def start(*arguments, model="model", **variables):
    command = [sys.executable, "-m", "fastdeploy_vl", "parse", model, *arguments]
    variables = os.environ | {"FASTDEPLOY_VL_API_KEY": API_KEY} | variables
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
    )


def finish(process, status=0):
    log, _ = process.communicate(timeout=300)
    assert process.returncode == status, log
    assert not any(secret in log for secret in (ACCESS_KEY, SECRET_KEY, API_KEY, "Traceback")), log
    return log


def places(bucket, server):
    return [f"s3://{bucket}/in", "-o", f"s3://{bucket}/out", "--server", server.url]


def put(store, bucket, folder):
    for path in filter(os.path.isfile, folder.rglob("*")):
        store.files.pipe_file(f"{bucket}/in/{path.relative_to(folder)}", path.read_bytes())


def put_scans(store, bucket, widths, tmp_path):
    for width in widths:
        write_scan(tmp_path / f"in/{width}.png", width)
    put(store, bucket, tmp_path / "in")


def statuses(store, bucket):
    lines = index_of(store.files.read_text(f"{bucket}/out/index.jsonl"))
    return {name: line["status"] for name, line in lines.items()}


def all_read(widths):
    return {f"{width}.png": "read" for width in widths}


@pytest.mark.parametrize("way", ["shards", "ray"])
def test_the_documents_are_those_of_one_run(way, request, store, bucket, server, tmp_path):
    put(store, bucket, write_mixed(tmp_path / "in"))
    parse(
        "model",
        tmp_path / "in",
        tmp_path / "one",
        server=server.url,
        keep_folders=True,
        chunks=True,
        draw=True,
    )
    widths = server.widths()
    if way == "ray":
        copies = [["--ray", request.getfixturevalue("cluster").address]]
    else:
        copies = [[f"--shard={number}/3"] for number in range(3)]

    for expected_widths in widths, []:
        for process in [start(*places(bucket, server), "--chunks", "--draw", *flags) for flags in copies]:
            finish(process)
        assert server.widths() == expected_widths

    for key in store.files.find(f"{bucket}/out"):
        data = store.files.cat_file(key)
        assert not any(secret.encode() in data for secret in (ACCESS_KEY, SECRET_KEY, API_KEY))
        path = tmp_path / key.removeprefix(f"{bucket}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.replace(f"s3://{bucket}".encode(), bytes(tmp_path)))
    assert documents_in(tmp_path / "out") == documents_in(tmp_path / "one")
    assert len((tmp_path / "out/index.jsonl").read_text().splitlines()) == 7
    assert "begun with another --chunks" in finish(start(*places(bucket, server), "--draw", *copies[0]), 2)


def test_both_nodes_work_and_ray_s_logs_hold_no_key(cluster, store, bucket, server, tmp_path):
    put_scans(store, bucket, range(101, 105), tmp_path)
    both = threading.Barrier(2)
    senders = set()

    def answer(request):
        senders.add(sender_of(request).pid)
        both.wait(60)
        return by_width(request)

    server.answer = answer
    log = finish(start(*places(bucket, server), "--ray", cluster.address, "--group-size=1"))
    assert len(senders) == 2
    assert "4 of 4 files, 4 pages" in log
    logs = b"".join(
        path.read_bytes() for path in cluster.logs.glob("session_latest/logs/**/*") if path.is_file()
    )
    assert logs
    assert not any(secret.encode() in logs for secret in (SECRET_KEY, API_KEY))


def test_a_killed_worker_loses_only_its_group(cluster, store, bucket, server, tmp_path):
    put_scans(store, bucket, range(101, 109), tmp_path)
    victims = [105]

    def answer(request):
        if request.image.width in victims:
            victims.clear()
            sender_of(request).kill()
        return by_width(request)

    server.answer = answer
    finish(start(*places(bucket, server), "--ray", cluster.address, "--group-size=2"))
    assert statuses(store, bucket) == all_read(range(101, 109))
    widths = server.widths()
    assert {width for width in widths if widths.count(width) > 1} in ({105}, {105, 106})


def test_a_file_that_kills_workers_is_set_aside(cluster, store, bucket, server, tmp_path):
    put_scans(store, bucket, [101, 102, POISON, 401], tmp_path)
    server.answer = poisoned
    log = finish(start(*places(bucket, server), "--ray", cluster.address), 1)
    assert statuses(store, bucket) == all_read([101, 102, 401]) | {f"{POISON}.png": "set aside"}
    assert f"{POISON}.png: it is set aside" in log


def test_a_lost_node_s_group_goes_to_another(cluster, store, bucket, server, tmp_path):
    put_scans(store, bucket, range(101, 105), tmp_path)
    node = cluster.nodes[1]
    lost = threading.Event()

    def answer(request):
        if not lost.is_set() and node.pid in [parent.pid for parent in sender_of(request).parents()]:
            cluster.kill_node(node)
            lost.set()
        lost.wait(60)
        return by_width(request)

    server.answer = answer
    finish(start(*places(bucket, server), "--ray", cluster.address, "--group-size=1"))
    assert lost.is_set()
    cluster.add_node()
    assert statuses(store, bucket) == all_read(range(101, 105))


@pytest.mark.parametrize("way", ["shard", "ray"])
def test_a_killed_store_ends_the_run_and_the_next_goes_on(way, request, store, bucket, server, tmp_path):
    put_scans(store, bucket, range(101, 107), tmp_path)
    flags = ["--group-size=1"]
    if way == "ray":
        flags += ["--ray", request.getfixturevalue("cluster").address, "--ray-workers=1"]

    def answer(request):
        if request.image.width == 104:
            store.kill()
        return by_width(request)

    server.answer = answer
    try:
        log = finish(start(*places(bucket, server), *flags), 2)
    finally:
        store.start()
    assert f"error: cannot write s3://{bucket}/out/104." in log
    wait_until(lambda: _is_readable(store, f"{bucket}/in"))

    server.answer = by_width
    server.widths()
    finish(start(*places(bucket, server), *flags))
    assert server.widths() == [104, 105, 106]
    assert statuses(store, bucket) == all_read(range(101, 107))


def _is_readable(store, folder):
    try:
        return bool(store.files.cat(folder, recursive=True))
    except OSError:
        return False


def test_a_wrong_key_is_one_line(store, bucket, server, tmp_path):
    put_scans(store, bucket, [101], tmp_path)
    log = finish(start(*places(bucket, server), AWS_SECRET_ACCESS_KEY="wrong"), 2)
    assert log.startswith(f"error: cannot read s3://{bucket}/in: ")
    assert len(log.splitlines()) == 1


def test_a_key_with_dots_stays_inside_the_output(server, tmp_path):
    """SeaweedFS has folders, and so no such keys. moto stores them as Amazon does."""
    moto = ThreadedMotoServer("127.0.0.1", 5555, verbose=False)
    moto.start()
    try:
        files = s3fs.S3FileSystem(endpoint_url="http://127.0.0.1:5555")
        files.mkdir("bucket")
        data = write_scan(tmp_path / "scan.png", 101).read_bytes()
        for key in "in/../../up.png", "in//twice.png", "in/*.png":
            files.pipe_file(f"bucket/{key}", data)
        output = tmp_path / "a/b/out"
        arguments = ["s3://bucket/in", "-o", output, "--server", server.url]
        finish(start(*arguments, AWS_ENDPOINT_URL="http://127.0.0.1:5555"))
    finally:
        moto.stop()
    written = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.md")}
    assert written == {"a/b/out/__/__/up.md", "a/b/out/twice.md", "a/b/out/*.md"}


def test_workers_with_a_model_of_their_own_write_what_one_run_writes(cluster, tmp_path):
    model = str(checkpoint_of("deepseek-vl2-mla"))
    for width in range(101, 105):
        write_scan(tmp_path / f"in/{width}.png", width)
    arguments = [tmp_path / "in", "--max-tokens=6", "--keep-folders", "--no-check"]
    finish(start(*arguments, "-o", tmp_path / "one", model=model))
    finish(start(*arguments, "-o", tmp_path / "out", "--ray", cluster.address, "--group-size=1", model=model))
    assert documents_in(tmp_path / "out") == documents_in(tmp_path / "one")
    assert json.loads((tmp_path / "out/101.json").read_text())["pages"][0]["elements"]


def test_a_local_cluster_listens_on_loopback_and_ends_with_the_run(server, tmp_path):
    """The machine has another address meanwhile, which Ray would prefer."""
    write_scan(tmp_path / "in/a.png", 101)
    addresses = {}
    processes = []

    def answer(request):
        processes.extend(psutil.Process(driver.pid).children(recursive=True))
        for process in processes:
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN:
                    addresses[each.laddr.ip.removeprefix("::ffff:")] = process.cmdline()[:3]
        return by_width(request)

    server.answer = answer
    subprocess.run(
        "ip address add 192.0.2.1/32 dev lo && ip route add default dev lo src 192.0.2.1",
        shell=True,
        check=True,
    )
    try:
        driver = start(tmp_path / "in", "-o", tmp_path / "out", "--server", server.url, "--ray=local")
        finish(driver)
    finally:
        subprocess.run("ip route del default && ip address del 192.0.2.1/32 dev lo", shell=True, check=True)
    assert list(addresses) == ["127.0.0.1"], addresses
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


def test_a_wrong_address_is_an_error_at_once(server, tmp_path):
    write_scan(tmp_path / "in/a.png", 101)
    log = finish(
        start(tmp_path / "in", "-o", tmp_path / "out", "--server", server.url, "--ray=127.0.0.1:9"), 2
    )
    assert "cannot connect to Ray at 127.0.0.1:9: Connection refused" in log


def test_a_mistyped_bucket_is_not_created(store, bucket, server, tmp_path):
    put_scans(store, bucket, [101], tmp_path)
    with pytest.raises(FastDeployVLError, match="bucket of s3://mistyped/out: it does not exist"):
        parse_corpus("model", f"s3://{bucket}/in", "s3://mistyped/out", server=server.url)
    assert not store.files.exists("mistyped")
