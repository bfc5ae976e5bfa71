import java.io.FileInputStream;
import java.io.InputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.time.Duration;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/**
 * Makes reads beside an open watch, on the JDK's own HTTP/2 client, and prints what failed.
 * The arguments are the CA's file, a token, a collection's URL and the number of reads.
 */
public class Reads {
    public static void main(String[] args) throws Exception {
        var roots = KeyStore.getInstance(KeyStore.getDefaultType());
        roots.load(null);
        roots.setCertificateEntry("ca", CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream(args[0])));
        var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
        trust.init(roots);
        var tls = SSLContext.getInstance("TLS");
        tls.init(null, trust.getTrustManagers(), null);
        var client = HttpClient.newBuilder().sslContext(tls).version(HttpClient.Version.HTTP_2).build();
        var request = HttpRequest.newBuilder().header("Authorization", "Bearer " + args[1]);

        var endedWatches = new AtomicInteger();
        var opened = client.sendAsync(request.uri(URI.create(args[2] + "?watch=1")).build(), BodyHandlers.ofInputStream());
        var watch = new Thread(() -> {
            try (InputStream events = opened.get().body()) {
                events.readAllBytes();
            } catch (Exception broken) {
                // A broken watch counts like one that has ended.
            }
            endedWatches.incrementAndGet();
        });
        watch.start();
        if (opened.handle((answer, failure) -> failure).get() != null) {
            watch.join();
        }

        // After a GOAWAY, this client may wait for an answer for ever.
        var read = request.uri(URI.create(args[2] + "?resourceVersion=0")).timeout(Duration.ofSeconds(10)).build();
        long failedReads = IntStream.range(0, Integer.parseInt(args[3])).parallel().filter(number -> {
            try {
                return client.send(read, BodyHandlers.discarding()).statusCode() != 200;
            } catch (Exception failed) {
                return true;
            }
        }).count();
        System.out.println(failedReads + " failed reads, " + endedWatches + " ended watches");
        System.exit(0);
    }
}
