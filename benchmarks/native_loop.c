/* The limit of a store: read one answer from a socket, and throw its bytes away. */
#include <errno.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SCRATCH = 256 << 10, BUFFER = 128 << 10, WAKE = 1 << 20, TAIL = 32 << 10 };

SSL_CTX *new_context(void) { return SSL_CTX_new(TLS_client_method()); }

static int receive(int fd, SSL *ssl, char *into, int size) {
    return ssl ? SSL_read(ssl, into, size) : read(fd, into, size);
}

static int must_wait(SSL *ssl, int result) {
    if (result >= 0) return 0;
    return ssl ? SSL_get_error(ssl, result) == SSL_ERROR_WANT_READ : errno == EAGAIN;
}

/* Returns how many bytes of the body were read. With no context, it speaks plain HTTP.
   `tuned` adds what shardload does: a buffer under TLS, and one wake-up for each MiB. */
long drain(int fd, SSL_CTX *context, int tuned, const char *request, long length) {
    char scratch[SCRATCH], *body;
    SSL *ssl = context ? SSL_new(context) : NULL;
    long done = 0;
    int count;
    struct pollfd waiting = {fd, POLLIN, 0};
    if (tuned) fcntl(fd, F_SETFL, O_NONBLOCK);
    if (ssl) {
        BIO *incoming = BIO_new_socket(fd, BIO_NOCLOSE);
        if (tuned) {
            BIO *buffer = BIO_new(BIO_f_buffer());
            BIO_set_read_buffer_size(buffer, BUFFER);
            incoming = BIO_push(buffer, incoming);
        }
        SSL_set_bio(ssl, incoming, BIO_new_socket(fd, BIO_NOCLOSE));
        while (must_wait(ssl, count = SSL_connect(ssl))) poll(&waiting, 1, -1);
        if (count != 1 || SSL_write(ssl, request, strlen(request)) <= 0) goto end;
    } else if (write(fd, request, strlen(request)) <= 0) {
        goto end;
    }
    while (must_wait(ssl, count = receive(fd, ssl, scratch, 4096))) poll(&waiting, 1, -1);
    if (count <= 0) goto end;
    scratch[count] = 0;
    if (!(body = strstr(scratch, "\r\n\r\n"))) goto end;
    done = scratch + count - (body + 4);
    while (done < length) {
        count = receive(fd, ssl, scratch, SCRATCH);
        if (count > 0) {
            done += count;
            continue;
        }
        if (!must_wait(ssl, count)) break;
        long left = length - done - TAIL;
        int wake = left > WAKE ? WAKE : left > 1 ? left : 1;
        setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &wake, sizeof wake);
        poll(&waiting, 1, -1);
    }
end:
    SSL_free(ssl);
    return done;
}
