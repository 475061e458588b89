//! Downloads from debuginfod servers, which are mocks on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use probe_tests::*;

use crate::debuginfo::strip;
use crate::samples::{DEPOT, DEPOT_CLANG};

struct Server {
    url: String,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` is also given the number of earlier requests. Connections stay open after it.
    fn new(answer: impl Fn(&mut TcpStream, usize) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&requests);
        thread::spawn(move || {
            let mut clients = Vec::new();
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                log.lock().unwrap().push(head.join("\n").to_lowercase());
                answer(&mut client, clients.len());
                clients.push(client);
            }
        });
        Self { url, requests }
    }

    fn with_file(file: Vec<u8>) -> Self {
        Self::new(move |client, _| reply(client, "200 OK", &file))
    }

    fn lacking() -> Self {
        Self::new(|client, _| reply(client, "404 Not Found", &[]))
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

/// More headers may follow the status. The client is free to hang up.
fn reply(client: &mut TcpStream, status: &str, body: &[u8]) {
    let length = body.len();
    let _ = write!(
        client,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
    );
    let _ = client.write_all(body);
}

/// A request that only DWARF can answer.
fn explain<'a>(t: &'a Test, urls: &str) -> Run<'a> {
    with_servers(t.bprobe("explain -x ./depot load_crates:9 aisle"), urls)
}

fn with_servers<'a>(run: Run<'a>, urls: &str) -> Run<'a> {
    run.env("DEBUGINFOD_URLS", urls).env("NO_PROXY", "127.0.0.1").env("BPROBE_CACHE", "cache")
}

fn debug_file(t: &Test) -> Vec<u8> {
    strip(t);
    fs::read(t.file("kept")).unwrap()
}

case!(a_file_is_downloaded_once, ANYWHERE);
fn a_file_is_downloaded_once(t: &Test) {
    let (lacking, having) = (Server::lacking(), Server::with_file(debug_file(t)));
    let urls = format!("{} {}/", lacking.url, having.url);
    explain(t, &urls).output();
    explain(t, &urls).output();
    explain(t, "").output();
    let [request] = &having.requests()[..] else { panic!("{:?}", having.requests()) };
    assert!(request.starts_with(&format!("get /buildid/{}/debuginfo ", strip(t))), "{request}");
}

case!(a_download_of_another_build_is_not_used, ANYWHERE);
fn a_download_of_another_build_is_not_used(t: &Test) {
    strip(t);
    let server = Server::with_file(fs::read(DEPOT_CLANG.path()).unwrap());
    explain(t, &server.url).refused(&[&server.url, "is not used"]);
}

case!(a_miss_is_remembered_for_a_while, ANYWHERE);
fn a_miss_is_remembered_for_a_while(t: &Test) {
    let file = debug_file(t);
    t.run(&format!("strip --strip-debug {DEPOT} -o symbols"));
    let symbols = fs::read(t.file("symbols")).unwrap();
    let improving = Server::new(move |client, earlier| {
        reply(client, "200 OK", if earlier == 0 { &symbols } else { &file });
    });
    let lacking = Server::lacking();
    let urls = format!("{} {}", lacking.url, improving.url);
    explain(t, &urls).refused(&["no DWARF"]);
    with_servers(t.bprobe("explain -x ./depot load_crates"), &urls).output();
    assert_eq!([lacking.requests().len(), improving.requests().len()], [1, 1]);
    fs::write(t.file("cache/cache_miss_s"), "0\n").unwrap();
    explain(t, &urls).output();
    assert_eq!([lacking.requests().len(), improving.requests().len()], [2, 2]);
}

case!(slow_servers_are_passed_over, ANYWHERE);
fn slow_servers_are_passed_over(t: &Test) {
    const HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\nx";
    let trickling = || {
        Server::new(|client, _| {
            let mut outcome = client.write_all(HEAD);
            while outcome.is_ok() {
                thread::sleep(Duration::from_millis(50));
                outcome = client.write_all(b"x");
            }
        })
    };
    let silent = Server::new(|_, _| {});
    let stalling = Server::new(|client, _| client.write_all(HEAD).unwrap());
    let servers = [silent, stalling, trickling(), Server::with_file(debug_file(t))];
    explain(t, &trickling().url).env("DEBUGINFOD_MAXTIME", "1").refused(&["too slow"]);
    let urls = servers.map(|server| server.url).join(" ");
    let said = explain(t, &urls).env("DEBUGINFOD_TIMEOUT", "1").output().stderr;
    assert_eq!(said.matches("too slow").count(), 3, "{said}");
}

case!(credentials_are_sent_and_never_shown, ANYWHERE);
fn credentials_are_sent_and_never_shown(t: &Test) {
    strip(t);
    let server = Server::new(|client, _| reply(client, "503 Busy", &[]));
    fs::write(t.file("headers"), "X-Token: s3cret\r\n \ns3cret\n").unwrap();
    let url = server.url.replace("//", "//me:s3cret%2F@");
    let run =
        explain(t, &format!("{url} ftp://me:s3cret@127.0.0.1")).env("DEBUGINFOD_VERBOSE", "1");
    let said = run.env("DEBUGINFOD_HEADERS_FILE", "headers").status(2).output().stderr;
    assert!(said.contains("503") && said.contains("line 3") && !said.contains("s3cret"), "{said}");
    let requests = server.requests();
    assert_eq!(requests.len(), 3, "one try and two more");
    for header in ["x-token: s3cret", &"Authorization: Basic bWU6czNjcmV0Lw==".to_lowercase()] {
        assert!(requests[0].contains(header), "{requests:?}");
    }
}

case!(the_size_is_limited, ANYWHERE);
fn the_size_is_limited(t: &Test) {
    let file = debug_file(t);
    let size = file.len();
    let server = Server::with_file(file);
    let run = |limit: usize| explain(t, &server.url).env("DEBUGINFOD_MAXSIZE", &limit.to_string());
    run(size - 1).refused(&["DEBUGINFOD_MAXSIZE"]);
    run(size).output();
}

case!(a_folder_is_a_server, ANYWHERE);
fn a_folder_is_a_server(t: &Test) {
    t.run(&format!("install -D kept 'my files/buildid/{}/debuginfo'", strip(t)));
    explain(t, &format!("file://{}", t.file("my%20files").display())).output();
}

/// Makes `NAME.key` and the certificate `NAME/cert.pem`.
fn certify(t: &Test, name: &str) {
    fs::create_dir(t.file(name)).unwrap();
    t.run(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
         -keyout {name}.key -out {name}/cert.pem"
    ));
}

case!(ima_signatures_are_enforced, ANYWHERE);
fn ima_signatures_are_enforced(t: &Test) {
    let file = debug_file(t);
    certify(t, "vendor");
    certify(t, "stranger");
    t.run("openssl dgst -sha256 -sign vendor.key -out signature kept");
    let signature = fs::read(t.file("signature")).unwrap();
    let digits: String = signature.iter().map(|byte| format!("{byte:02x}")).collect();
    let header =
        format!("X-DEBUGINFOD-IMASIGNATURE: 03020400000000{:04x}{digits}", signature.len());
    let unsigned = Server::with_file(file.clone());
    let signed = Server::new(move |client, _| reply(client, &format!("200 OK\r\n{header}"), &file));
    let run = |server: &Server, trusted| {
        explain(t, &format!("ima:enforcing {} ima:ignore", server.url))
            .env("DEBUGINFOD_IMA_CERT_PATH", trusted)
    };
    run(&unsigned, "vendor").refused(&["without a signature"]);
    run(&signed, "stranger").refused(&["no certificate in stranger"]);
    run(&signed, "stranger:vendor").output();
}

case!(https_goes_by_the_systems_certificates, ANYWHERE.with(&[Feature::Tool("python3")]));
fn https_goes_by_the_systems_certificates(t: &Test) {
    t.run(&format!("install -D kept buildid/{}/debuginfo", strip(t)));
    certify(t, "server");
    certify(t, "stranger");
    let script = "import http.server as h, ssl
server = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain('server/cert.pem', 'server.key')
server.socket = tls.wrap_socket(server.socket, server_side=True)
with open('port', 'w') as file: file.write(str(server.server_port))
print('ready', flush=True)
server.serve_forever()";
    let mut server = t.spawn(&format!("python3 -c \"{script}\""));
    server.wait_for("ready");
    let url = format!("https://127.0.0.1:{}", t.read("port"));
    explain(t, &url).env("SSL_CERT_FILE", "stranger/cert.pem").refused(&["certificate"]);
    explain(t, &url).env("SSL_CERT_FILE", "server/cert.pem").output();
}

case!(the_kernel_is_downloaded_only_if_btf_falls_short, GUEST.with(&[Feature::KernelBtf]));
fn the_kernel_is_downloaded_only_if_btf_falls_short(t: &Test) {
    let server = Server::lacking();
    let explain = |probe: &str| {
        let hidden = r#"unshare -m sh -c 'mount -t tmpfs none /usr/lib/debug; exec "$@"' sh"#;
        with_servers(t.bprobe(&format!("explain {probe}")), &server.url).under(hidden)
    };
    explain("vfs_read file->f_flags").output().says(&["BTF is enough"]);
    assert_eq!(server.requests().len(), 0);
    explain("vfs_read:3").refused(&["no DWARF"]);
    assert_eq!(server.requests().len(), 1);
}
