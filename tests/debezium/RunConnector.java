import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Properties;

/** Runs Debezium with a file of properties, and prints each change until its input is closed. */
public class RunConnector {
  public static void main(String[] arguments) throws IOException {
    Properties properties = new Properties();
    properties.load(new FileReader(arguments[0]));
    DebeziumEngine<ChangeEvent<String, String>> engine =
        DebeziumEngine.create(Json.class)
            .using(properties)
            .using(RunConnector::ended)
            .notifying(event -> System.out.println("change " + event.value()))
            .build();
    Thread closer = new Thread(() -> closeWithInput(engine));
    closer.setDaemon(true);
    closer.start();
    engine.run();
  }

  private static void ended(boolean succeeded, String message, Throwable error) {
    if (!succeeded) {
      System.err.println(message);
      error.printStackTrace();
      System.exit(1);
    }
  }

  private static void closeWithInput(DebeziumEngine<?> engine) {
    try {
      System.in.readAllBytes();
      engine.close();
      System.exit(0);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }
}
